"""Count a decision as the shim will bill it: the shared head once, plus each question's tail."""

import json
import sys
from dataclasses import replace
from functools import partial

from admission.apis.replies import usage_in
from admission.backends.shim.decisions import SYSTEM_ONE
from admission.backends.shim.rendering import Decision, Shim
from admission.backends.shim.trim import check_not_cut
from admission.core.count import Basis, Count, Slack
from admission.core.errors import Refusal, invalid, not_ready, uncountable
from admission.core.job import Caller, Job
from admission.core.jsonbody import footprint
from admission.core.limits import Limits
from admission.core.server import Measurement, PendingCount
from admission.counting.bound import lower_bound
from admission.counting.calls import TooLongToCount
from admission.counting.counter import Counter
from admission.counting.prefix import count_fan
from admission.counting.servercounter import ServerCounter
from admission.counting.tokenizing import Tokenizing
from admission.runtime import workers
from admission.runtime.client import Client

# Copying text is about this much cheaper than parsing or tokenizing it.
_COPY_DISCOUNT = 256
# While it is counted, a decision is held as read, as rendered, and as sent to be tokenized.
_COPIES = 3
# The text around an image's slot can be tokenized otherwise once the image is in it.
_SEAM_TOKENS = 16
# The decision may queue behind other clients' work on the GPU.
_PATIENCE_SECONDS = 60
_TRIAL = {
    "state": {"lamp": "lit", "café": [1, 2]},
    "questions": {
        "lit": {"type": "noul", "instructions": "Is the lamp lit?"},
        "pick": {"type": "choice", "criteria": {"one": "the first", "two": None}},
    },
}


def decision_tally(
    engine: Tokenizing, shim: Shim, job: Job[Decision], caller: Caller
) -> PendingCount:
    (decision,) = job.prompts
    caller = replace(caller, brings_key=False)  # the shim sends vLLM none

    async def check(count: Count, limits: Limits) -> None:
        # This goes ahead of the model's length: a client that shortened to that would be refused
        # again.
        if not count.at_least and count.longest <= limits.cap:
            await check_not_cut(decision, count, shim, engine.counter.encoder(caller))

    async def finish() -> Measurement:
        try:
            count = await count_decision(decision, shim, engine.counter, caller)
        except TooLongToCount as stopped:
            count = Count.lower_bound(stopped.at_least)
        except Refusal as refusal:
            raise _in_the_shims_terms(refusal, shim) from None
        return Measurement(count, engine.window(caller.model), partial(check, count))

    texts = decision.record, *decision.inline_images
    return PendingCount(
        _COPIES * (sum(map(sys.getsizeof, texts)) + footprint(decision.questions)), finish
    )


def _in_the_shims_terms(refusal: Refusal, shim: Shim) -> Refusal:
    """Restate an error of vLLM's. The model name was the shim's choice, not the client's."""
    if refusal.server_body is None:
        return refusal
    if refusal.server_status == 404:
        return not_ready(f"vLLM does not serve {shim.health.model!r}, the model the shim asks for")
    return invalid(refusal.message)


async def count_decision(decision: Decision, shim: Shim, counter: Counter, caller: Caller) -> Count:
    encode, cap, total_cap = counter.encoder(caller), caller.count_limit, caller.total_count_limit
    # Before rendering, which copies the record once for every question.
    if bound := await lower_bound(decision.record, cap, encode):
        return Count.lower_bound(bound)
    effort = len(decision.questions) * (len(decision.record) // _COPY_DISCOUNT + 100)
    fan = await workers.run(effort, partial(shim.prompts, decision))
    if bound := await lower_bound(fan.longest(), cap, encode):
        return Count.lower_bound(bound)
    # Joining can add a token at each seam.
    seams = len(fan.tails)
    if bound := await lower_bound("".join(fan.tails), max(cap, total_cap) + seams, encode):
        (first,) = await encode([fan.head + fan.tails[0]])
        return Count.of([len(first)], Basis.ESTIMATE, max(bound - seams, len(first)))
    lengths, shared = await count_fan(fan, encode)

    image_tokens = 0
    if decision.inline_images:
        if not isinstance(counter, ServerCounter):
            raise uncountable("images", "the server has no /tokenize")
        expanded = len(await counter.remote.ids(shim.first_image_prompt(decision), caller))
        image_tokens = expanded - lengths[0]
    # A linked image is never fetched, so it is given all that the shim allows for one.
    allowed = decision.linked_images * shim.health.images.token_bound if shim.health.images else 0
    image_tokens += allowed

    total = sum(lengths) - shared * (len(lengths) - 1) + image_tokens
    prompts = tuple(length + image_tokens for length in lengths)
    slack = Slack(allowed + _SEAM_TOKENS, _SEAM_TOKENS) if decision.linked_images else None
    return counter.count_of_encoded(prompts, total, caller).within(slack)


async def test_a_decision(
    client: Client, upstream: str, shim: Shim, counter: Counter, must_match: bool
) -> None:
    """/health does not report the system prompt or the labels, so only a bill shows them."""
    caller = Caller(shim.health.model)
    try:
        count = await count_decision(shim.decision(_TRIAL), shim, counter, caller)
    except Refusal as refusal:
        if refusal.is_delay:
            raise
        raise not_ready(f"cannot count a test decision: {refusal.message}") from None
    payload = json.dumps(_TRIAL).encode()
    answer = await client.insist(upstream, "/v1/systemone", payload, timeout=_PATIENCE_SECONDS)
    if answer.status != 200 or not answer.body:
        detail = str(answer.body.get("detail", "no JSON"))[:300]
        raise not_ready(f"the shim answered {answer.status} to a test decision: {detail}")
    billed = usage_in(answer.body, SYSTEM_ONE)
    if must_match and billed not in (None, count.total):
        raise not_ready(
            f"the shim reported {billed} tokens for a test decision counted at {count.total}; "
            "point --shim and --shim-config at the files it runs with, or, for a release that "
            "reports in another way, pass --on-count-mismatch warn"
        )
