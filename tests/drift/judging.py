"""Hold the proxy's verdict on a request to what the server itself makes of it."""

import json
import re
from collections import Counter
from typing import NamedTuple

from admission.apis.skeleton import skeletons
from admission.core.errors import Code
from admission.core.job import Caller, ExpansionLimit
from admission.gate.request import Request
from tests.drift.making import WORD

APIS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
# What a verdict may be. Anything else is drift.
SOUND = ("exact", "inexact", "unread", "uncountable", "cuts")
# The reasons for `uncountable` that are the proxy's own failure, and no fact about the request.
_FALSE_REASONS = ("shortened copy",)


class Findings(NamedTuple):
    outcomes: Counter
    # Each request with another outcome, after what was wrong.
    drift: list
    # The types of item, part and tool in the requests that the server took.
    types: list


async def run(maker, schema, path, gates, oracle, requests):
    """Judge so many requests that the server takes."""
    outcomes, drift, types = Counter(), [], set()
    while sum(outcomes[name] for name in (*SOUND, "drift")) < requests:
        assert outcomes["rejected by the server"] < 20 * requests + 200, outcomes
        body = oracle.completed(path, maker.request(schema))
        truth = await oracle.tokens(path, body)
        if truth is None:
            maker.tell(0)
            outcomes["rejected by the server"] += 1
            continue
        gate = gates[outcomes.total() % len(gates)]
        outcome = await outcome_of(gate, oracle, path, body, truth)
        maker.tell(0.3 if outcome in ("unread", "uncountable", "cuts") else 1)
        if outcome not in SOUND:
            drift.append(f"{outcome}\n    {json.dumps(body, ensure_ascii=False)}")
            outcome = "drift"
        outcomes[outcome] += 1
        types.update(re.findall(r'"type": "(\w+)"', json.dumps(body)))
    return Findings(outcomes, sorted(drift, key=len), sorted(types))


async def verdict_on(gate, path, body):
    caller = Caller()
    with caller.lifetime:
        request = Request(json.dumps(body).encode(), caller=caller)
        return await gate.verdict_on(gate.route("POST", path), request)


async def outcome_of(gate, oracle, path, body, truth):
    verdict = await verdict_on(gate, path, body)
    count, refusal = verdict.count, verdict.refusal
    if count and truth not in count.usage_range:
        return f"counted {count.total} (exact: {count.exact}), and the server has {truth}"
    texts = _texts_that_must_be_read(gate, path, body)
    if refusal is None:
        lost = await oracle.unread(path, body, [word for word, _ in texts])
        if lost:
            return f"admitted, and the server does not read {sorted(lost)}"
        return "exact" if count.exact else "inexact"
    if refusal.code is Code.UNCOUNTABLE:
        is_false = any(reason in refusal.message for reason in _FALSE_REASONS)
        return refusal.message[:300] if is_false else "uncountable"
    if refusal.code is not Code.TRUNCATION_REFUSED:
        return f"refused with {refusal.code}: {refusal.message[:300]}"
    if not verdict.unread:
        return "cuts"
    for word in [word for word, where in texts if where == refusal.param]:
        # A name that stands in two places may be read in only the other.
        if json.dumps(body).count(word) > 1 or await oracle.unread(path, body, [word]):
            return "unread"
    if not any(where == refusal.param for _, where in texts):
        return "unread"  # it has no word to look for
    return f"refused for {refusal.param}, which the server reads"


def _texts_that_must_be_read(gate, path, body):
    """Give each word whose loss is to be refused, and the path that a refusal would name."""
    fields = gate.route("POST", path).api.text_fields
    (skeleton,) = skeletons(body, fields, ExpansionLimit())
    texts = []
    every_text = skeleton.unread(frozenset(range(skeleton.marker_count)))
    for marked, text in zip(skeleton.marked, every_text, strict=True):
        value = body
        for step in marked.path:
            value = value if isinstance(value, str) else value[step]
        if marked.is_needed:
            texts += [(word, text.path) for word in WORD.findall(json.dumps(value))]
    return texts


def report(title, findings):
    """Print the share of each outcome, and fail if there is any drift."""
    outcomes, drift, types = findings
    judged = outcomes.total() - outcomes["rejected by the server"]
    shares = ", ".join(f"{outcomes[name] / judged:.1%} {name}" for name in SOUND)
    rejected = outcomes["rejected by the server"]
    print(f"\n{title}: of {judged} requests, {shares}. The server rejected {rejected} more.")
    print(f"Types: {', '.join(types)}")
    assert not drift, f"{len(drift)} requests show drift. The shortest:\n" + "\n".join(drift[:8])
    assert outcomes["exact"] + outcomes["inexact"], "no request was admitted"
