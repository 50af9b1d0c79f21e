"""Whether the shim would cut a request, by the rule of its release.

Both rules measure the record alone, not the prompt around it. That takes a second pass over the
record, so it is made only for a prompt that comes near the limit.
"""

from admission.backends.shim.rendering import Decision, Shim
from admission.core.count import Count
from admission.core.errors import overflow
from admission.tokenizer.prefix import count_fan
from admission.tokenizer.prompts import Encode

# Tokenized alone, a record can differ from the same text in a prompt by a few tokens at each end.
_SEAM_TOKENS = 64


def record_limit(shim: Shim) -> int | None:
    """The fixed limit on a record's tokens, if the shim has one."""
    if shim.health.selector == "v2":
        return shim.health.state_cap
    return shim.health.max_state_tokens or None


def context_limit(shim: Shim) -> int | None:
    """The limit on a record and its question together, past which the latest shim selects."""
    model_len = shim.health.vllm_max_model_len
    return model_len - shim.context_slack if shim.health.selector == "v2" and model_len else None


async def check_not_cut(decision: Decision, count: Count, shim: Shim, encode: Encode) -> None:
    images = len(decision.inline_images) + decision.linked_images
    reserved = images * shim.health.images.token_bound if shim.health.images else 0
    most_record, most_context = record_limit(shim), context_limit(shim)
    near = count.longest + _SEAM_TOKENS
    near_record = most_record is not None and near > most_record
    near_context = most_context is not None and near + reserved > most_context
    if not (near_record or near_context):
        return

    (ids,) = await encode([decision.record])
    record = len(ids)
    if most_record is not None and record > most_record:
        detail = f"its record has {record} tokens, and the shim would cut all over {most_record}"
        raise overflow(most_record, record - most_record, detail, "input")
    if most_context is not None and near_context:
        questions, _ = await count_fan(shim.prompts(Decision("", decision.questions)), encode)
        needed = record + max(questions) + reserved
        if needed > most_context:
            with_images = f", {reserved} of them set aside for images" if reserved else ""
            detail = f"the shim puts it at {needed} tokens{with_images}, over its {most_context}"
            raise overflow(most_context, needed - most_context, detail, "input")
