"""Count a decision as the shim reports it: the shared head once, plus each question's tail."""

import json
from functools import partial

from admission.apis.decisions import SYSTEM_ONE
from admission.apis.replies import usage_in
from admission.backends.shim.boxcounting import IMAGE_SEAM_TOKENS, count_boxes
from admission.backends.shim.decisions import decision_of
from admission.backends.shim.rendering import Decision, Shim
from admission.core.count import NO_COUNT, Basis, Count, Slack
from admission.core.errors import Refusal, not_ready, uncountable
from admission.core.job import Caller
from admission.counting.bound import lower_bound
from admission.counting.counter import Counter
from admission.counting.prefix import Fan, count_fan
from admission.counting.prompts import Encode
from admission.counting.remote import RemoteTokenizer
from admission.counting.servercounter import ServerCounter
from admission.runtime import workers
from admission.runtime.client import Client

# Copying text is about this much cheaper than parsing or tokenizing it.
_COPY_DISCOUNT = 256
# The decision may queue behind other clients' work on the GPU.
_PATIENCE_SECONDS = 60
_TEST_DECISION = {
    "state": {"lamp": "lit", "café": [1, 2]},
    "questions": {
        "lit": {"type": "noul", "instructions": "Is the lamp lit?"},
        "pick": {"type": "choice", "criteria": {"one": "the first", "two": None}},
    },
}


async def count_decision(decision: Decision, shim: Shim, counter: Counter, caller: Caller) -> Count:
    """Count a decision. One that is far too long gets only a bound, which is much quicker."""
    count = NO_COUNT
    if decision.questions:
        count = await _count_questions(decision, shim, counter, caller)
    if decision.box_prompts and not count.is_lower_bound:
        boxes = await count_boxes(decision.box_prompts, shim, _remote_of(counter), caller)
        count = count.plus(boxes)
    return count


async def _count_questions(
    decision: Decision, shim: Shim, counter: Counter, caller: Caller
) -> Count:
    encode = counter.encoder(caller)
    # This comes before rendering, which copies the record once for every question.
    if bound := await lower_bound(decision.record, caller.count_limit, encode):
        return Count.lower_bound(bound)
    effort = len(decision.questions) * (len(decision.record) // _COPY_DISCOUNT + 100)
    fan = await workers.run(effort, partial(shim.prompts, decision))
    if bound := await lower_bound(fan.longest(), caller.count_limit, encode):
        return Count.lower_bound(bound)
    if too_large := await _count_if_far_over_the_total(fan, encode, caller):
        return too_large

    lengths, shared = await count_fan(fan, encode)
    inline_tokens = 0
    if decision.inline_images:
        first_with_images = await _remote_of(counter).ids(shim.first_image_prompt(decision), caller)
        inline_tokens = len(first_with_images) - lengths[0]
    # A linked image is never fetched, so it is given all that the shim allows for one.
    linked_tokens = decision.link_count * shim.tokens_allowed_per_image
    image_tokens = inline_tokens + linked_tokens

    tails = sum(length - shared for length in lengths)
    prompts = [length + image_tokens for length in lengths]
    count = counter.count_of_encoded(prompts, shared + image_tokens + tails, caller)
    if decision.link_count:
        return count.within(Slack(below=linked_tokens + IMAGE_SEAM_TOKENS, above=IMAGE_SEAM_TOKENS))
    return count


async def _count_if_far_over_the_total(fan: Fan, encode: Encode, caller: Caller) -> Count | None:
    """Give an estimate if the questions alone are far over the total cap."""
    seams = len(fan.tails)  # joining can add a token at each
    limit = max(caller.count_limit, caller.total_count_limit) + seams
    bound = await lower_bound("".join(fan.tails), limit, encode)
    if bound is None:
        return None
    (first,) = await encode([fan.head + fan.tails[0]])
    return Count.of([len(first)], Basis.ESTIMATE, total=max(bound - seams, len(first)))


def _remote_of(counter: Counter) -> RemoteTokenizer:
    """Give vLLM's own tokenizer, since only vLLM can say how many tokens an image makes."""
    if not isinstance(counter, ServerCounter):
        raise uncountable("images", "the server has no /tokenize")
    return counter.remote


async def test_a_decision(
    client: Client, upstream: str, shim: Shim, counter: Counter, must_match: bool
) -> None:
    """Raise unless the shim answers a tiny decision, with the usage that was counted for it.

    /health does not report the system prompt or the labels, so only the usage shows them.
    """
    caller = Caller(shim.health.model)
    try:
        count = await count_decision(decision_of(shim, _TEST_DECISION), shim, counter, caller)
    except Refusal as refusal:
        if refusal.is_delay:
            raise
        raise not_ready(f"cannot count a test decision: {refusal.message}") from None
    payload = json.dumps(_TEST_DECISION).encode()
    answer = await client.insist(upstream, "/v1/systemone", payload, timeout=_PATIENCE_SECONDS)
    if answer.status != 200 or not answer.body:
        detail = str(answer.body.get("detail", "no JSON"))[:300]
        raise not_ready(f"the shim answered {answer.status} to a test decision: {detail}")
    usage = usage_in(answer.body, SYSTEM_ONE)
    if must_match and usage not in (None, count.total):
        raise not_ready(
            f"the shim reported {usage} tokens for a test decision counted at {count.total}; "
            "point --shim and --shim-config at the files it runs with, or, for a release that "
            "reports in another way, pass --on-count-mismatch warn"
        )
