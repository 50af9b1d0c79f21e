"""Whether the shim would cut a request, by the rule of its release, and whether it has.

Both rules measure the record alone, not the prompt around it. That takes a second pass over the
record, so it is made only for a prompt that comes near the limit.
"""

from admission.backends.shim.rendering import Decision, Shim
from admission.core.count import Count
from admission.core.errors import Code, Refusal, overflow
from admission.core.jsonbody import JsonObject, object_or_empty
from admission.counting.prefix import count_fan
from admission.counting.prompts import Encode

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


async def refusal_if_it_would_cut(
    decision: Decision, count: Count, shim: Shim, encode: Encode
) -> Refusal | None:
    """Apply the shim's own rule to a decision, before it is sent."""
    images = len(decision.inline_images) + decision.linked_images
    reserved = images * shim.health.images.token_bound if shim.health.images else 0
    most_record, most_context = record_limit(shim), context_limit(shim)
    near = count.longest + _SEAM_TOKENS
    near_record = most_record is not None and near > most_record
    near_context = most_context is not None and near + reserved > most_context
    if not (near_record or near_context):
        return None

    (ids,) = await encode([decision.record])
    record = len(ids)
    if most_record is not None and record > most_record:
        detail = f"its state has {record} tokens, and the shim would cut all over {most_record}"
        return overflow(most_record, record - most_record, detail, "input")
    if most_context is not None and near_context:
        questions, _ = await count_fan(shim.prompts(Decision("", decision.questions)), encode)
        needed = record + max(questions) + reserved
        if needed > most_context:
            with_images = f", {reserved} of them set aside for images" if reserved else ""
            detail = f"the shim puts it at {needed} tokens{with_images}, over its {most_context}"
            return overflow(most_context, needed - most_context, detail, "input")
    return None


def check_not_cut(shim: Shim, count: Count, payload: bytes) -> None:
    """Raise if the shim's answer shows that it cut the record."""
    if not (answer := object_or_empty(payload)):
        raise Refusal(Code.UPSTREAM_UNREACHABLE, "the shim answered 200 with no JSON object")
    if _reports_cut(answer, count):
        raise _cut_refusal(shim, count)


def _reports_cut(reply: JsonObject, count: Count) -> bool:
    effort = reply.get("effort_used")
    if isinstance(effort, dict) and effort.get("state_selection"):
        return True
    # /v1/decisions drops that note, and a cut record is billed whole. What was read still tells.
    billed, read = _usage(reply, "input_tokens"), _usage(reply, "processed_input_tokens")
    if billed is None or read is None:
        return False
    # One-way attention reads the shared head once, and two-way attention every prompt whole.
    return read < billed or (count.exact and billed == count.total < read < sum(count.prompts))


def _cut_refusal(shim: Shim, count: Count) -> Refusal:
    known = [limit for limit in (record_limit(shim), context_limit(shim)) if limit is not None]
    detail = (
        "the shim cut it sooner than expected (see --shim-context-slack); its answer is withheld"
    )
    return overflow(min(known, default=count.longest), 0, detail, "input")


def _usage(reply: JsonObject, name: str) -> int | None:
    usage = reply.get("usage")
    tokens = usage.get(name) if isinstance(usage, dict) else None
    return tokens if isinstance(tokens, int) else None
