"""Count a decision as the shim will bill it: the shared head once, plus each question's tail."""

import json
from functools import partial

from admission.apis.replies import usage_in
from admission.backends.shim.decisions import SYSTEM_ONE
from admission.backends.shim.rendering import Decision, Shim
from admission.core.count import Basis, Count, Slack
from admission.core.errors import Refusal, not_ready, uncountable
from admission.core.job import Caller
from admission.counting.bound import lower_bound
from admission.counting.counter import Counter
from admission.counting.prefix import count_fan
from admission.counting.servercounter import ServerCounter
from admission.runtime import workers
from admission.runtime.client import Client

# Copying text is about this much cheaper than parsing or tokenizing it.
_COPY_DISCOUNT = 256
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
