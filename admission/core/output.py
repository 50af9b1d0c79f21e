"""How many tokens may follow a prompt, and what becomes of the request's output limit."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from admission.core.count import Count
from admission.core.errors import Code, Refusal, overflow, overflow_message
from admission.core.inputs import advice_for
from admission.core.jsonbody import JsonObject
from admission.core.limits import UNLIMITED, Limits

# What a template may put around the reasoning, where that is part of a second prompt.
_BETWEEN_PASSES = 32


@dataclass(frozen=True, slots=True)
class OutputAsk:
    # The field that holds the limit, and its value.
    param: str
    tokens: int | None
    # What the API takes an unset limit to mean, where that is not "all that fits".
    unset_means: int | None = None
    # The least limit that the request can run with, and the field that says so.
    floor: int = 0
    floor_param: str = "min_tokens"
    # Where a limit is written, if not in `param`. A dot leads into an object.
    fields: tuple[str, ...] = ()
    # The server would not read the limit where the client put it.
    misplaced: bool = False


class OutputLimit(NamedTuple):
    tokens: int
    action: Literal["filled", "clamped", "copied"]


def room(prompt_tokens: int, limits: Limits) -> int:
    """The largest output limit that the server takes as it is; below 1 if there is none."""
    if limits.block_size:
        blocks = -(-prompt_tokens // limits.block_size)
        return limits.model_len - blocks * limits.block_size
    rest = limits.model_len - prompt_tokens
    if limits.window.generates_twice:
        return (rest - _BETWEEN_PASSES) // 2
    if limits.shapes:
        fitting = (new for length, new in limits.shapes if length >= prompt_tokens)
        return min(rest, max(fitting, default=0))
    return rest


def least_output(ask: OutputAsk, limits: Limits) -> int:
    """The tokens that a prompt must leave for its answer, if the request is to be admitted."""
    if ask.tokens is not None and not limits.clamp:
        return max(ask.tokens, 1)
    return min(limits.min_output or 1, _wanted(ask, limits))


def _wanted(ask: OutputAsk, limits: Limits) -> int:
    if ask.tokens is not None:
        return max(ask.tokens, 1)
    return limits.default_max_tokens or ask.unset_means or UNLIMITED


def decide_output(ask: OutputAsk, count: Count, limits: Limits) -> OutputLimit | None:
    """The limit to write into a request whose prompt fits, or None to leave it as it is."""
    as_given = None
    if ask.misplaced and ask.tokens is not None:
        as_given = OutputLimit(ask.tokens, "copied")
    if not limits.sets_output:
        return as_given
    # Room never grows with the prompt, so the longest prompt has the least.
    available = _safe_room(count.longest, count.margin, limits)
    if ask.floor > available:
        raise Refusal(
            Code.MIN_TOKENS_TOO_LARGE,
            f"`{ask.floor_param}` needs {ask.floor} tokens of output, "
            f"but a prompt of {count.longest} tokens leaves {available}.",
            param=ask.floor_param,
            limit=available,
        )
    least = least_output(ask, limits)
    if available < least and (ask.tokens is None or limits.clamp):
        detail = (
            f"it has {count.longest} tokens, which leaves {max(available, 0)} for the answer "
            f"where {least} are needed{' (--min-output-tokens)' * (least > 1)}"
        )
        advice = (
            advice_for(limits.model_len + 2 * (least - available), limits)
            if limits.window.generates_twice
            else advice_for(count.longest + least, limits)
        )
        raise overflow(limits.model_len, least - available, detail, None, advice)
    if ask.tokens is None:
        return OutputLimit(max(min(_wanted(ask, limits), available), ask.floor), "filled")
    if ask.tokens <= available:
        return as_given
    if limits.clamp:
        return OutputLimit(available, "clamped")
    message = (
        f"`{ask.param}` is {ask.tokens}, but the largest that passes "
        f"with a prompt of {count.longest} tokens is {available}. "
        # Agents read the room from this form, in a message that also says `max_tokens`.
        f"({Code.MAX_TOKENS_TOO_LARGE}, available_tokens: {available}) "
        "Lower it, or start the proxy with --excess-max-tokens clamp."
    )
    if ask.tokens <= _safe_room(1, count.margin, limits):
        detail = f"it leaves {available} of the {ask.tokens} tokens asked for"
        message += " " + overflow_message(limits.model_len, detail)
    raise Refusal(Code.MAX_TOKENS_TOO_LARGE, message, param=ask.param, limit=available)


def write_limit(body: JsonObject, ask: OutputAsk, tokens: int) -> None:
    for field in ask.fields or (ask.param,):
        if "." in field:
            outer, inner = field.split(".")
            body[outer] = {**(body.get(outer) or {}), inner: tokens}
        else:
            body[field] = tokens


def _safe_room(prompt_tokens: int, margin: int, limits: Limits) -> int:
    # A few more prompt tokens can cost a whole block or a whole shape.
    shrunk = max(room(prompt_tokens, limits) - margin, 1)
    return min(shrunk, room(prompt_tokens + margin, limits))
