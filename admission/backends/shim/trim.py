"""Whether the shim would cut a request, by the rule of its release, and whether it has.

Both rules measure the record alone, not the prompt around it. That takes a second pass over the
record, so it is made only for a prompt that comes near the limit.
"""

from admission.backends.shim.rendering import Decision, Shim
from admission.core.count import Count
from admission.core.errors import Code, Excess, Refusal, overflow
from admission.core.jsonbody import JsonObject, object_or_empty
from admission.counting.prefix import count_fan
from admission.counting.prompts import Encode

# Tokenized alone, a record can differ from the same text in a prompt by a few tokens at each end.
_SEAM_TOKENS = 64
# These open a refusal's message. Neither limit is the model's context length.
_FOR_A_STATE = "For a state, the shim's"
_FOR_A_PROMPT = "The shim's"


def record_limit(shim: Shim) -> int | None:
    """The fixed limit on a record's tokens, if the shim has one."""
    if shim.health.selector == "v2":
        return shim.health.state_cap
    return shim.health.max_state_tokens or None


def context_limit(shim: Shim) -> int | None:
    """The limit on a record and its question together, past which the latest shim selects."""
    model_len = shim.health.vllm_max_model_len
    if shim.health.selector == "v2" and model_len:
        return model_len - shim.context_slack
    return None


async def refusal_if_it_would_cut(
    decision: Decision, count: Count, shim: Shim, encode: Encode
) -> Refusal | None:
    """Apply the shim's own rule to a decision, before it is sent."""
    if not decision.questions:
        return None  # the shim never cuts the prompt of a box question
    set_aside = len(decision.images) * shim.tokens_allowed_per_image
    most_record = record_limit(shim)
    most_context = context_limit(shim)
    at_most = count.longest + _SEAM_TOKENS
    is_near_record_limit = most_record is not None and at_most > most_record
    is_near_context_limit = most_context is not None and at_most + set_aside > most_context
    if not (is_near_record_limit or is_near_context_limit):
        return None

    (ids,) = await encode([decision.record])
    record = len(ids)
    if most_record is not None and record > most_record:
        detail = f"its state has {record} tokens, and the shim would cut all over {most_record}"
        return overflow(most_record, Excess(record - most_record, detail), "input", _FOR_A_STATE)
    if most_context is None or not is_near_context_limit:
        return None

    without_the_record = shim.prompts(Decision("", decision.questions))
    questions, _ = await count_fan(without_the_record, encode)
    needed = record + max(questions) + set_aside
    if needed <= most_context:
        return None
    with_images = f", {set_aside} of them set aside for images" if set_aside else ""
    detail = (
        f"the shim's own estimate of it is {needed} tokens{with_images}, "
        f"over the shim's limit of {most_context}"
    )
    return overflow(most_context, Excess(needed - most_context, detail), "input", _FOR_A_PROMPT)


def check_not_cut(shim: Shim, count: Count, payload: bytes) -> None:
    """Raise if the shim's answer shows that it cut the record."""
    reply = object_or_empty(payload)
    if not reply:
        raise Refusal(Code.UPSTREAM_UNREACHABLE, "the shim answered 200 with no JSON object")
    if not _reports_a_cut(reply, count):
        return
    limits = [limit for limit in (record_limit(shim), context_limit(shim)) if limit is not None]
    detail = (
        "the shim cut it sooner than expected (see --shim-context-slack); its answer is withheld"
    )
    raise overflow(min(limits, default=count.longest), Excess(0, detail), "input", _FOR_A_PROMPT)


def _reports_a_cut(reply: JsonObject, count: Count) -> bool:
    effort = reply.get("effort_used")
    if isinstance(effort, dict) and effort.get("state_selection"):
        return True
    # /v1/decisions drops that note, and reports a cut record's whole size. What was read tells.
    usage = _usage(reply, "input_tokens")
    read = _usage(reply, "processed_input_tokens")
    if usage is None or read is None:
        return False
    if read < usage:
        return True
    # One-way attention reads the shared head once, and two-way attention every prompt whole. An
    # amount between the two is therefore two-way attention over a record that was cut.
    is_as_counted = count.exact and usage == count.total
    return is_as_counted and count.total < read < sum(count.prompts)


def _usage(reply: JsonObject, name: str) -> int | None:
    usage = reply.get("usage")
    if isinstance(usage, dict) and isinstance(usage.get(name), int):
        return int(usage[name])
    return None
