"""How many tokens may follow a prompt, and what becomes of the request's output limit."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from admission.core.count import Count
from admission.core.errors import Code, Excess, Refusal, overflow, overflow_message
from admission.core.inputs import advice_for
from admission.core.jsonbody import JsonObject
from admission.core.limits import UNLIMITED, Limits

# What a template may put around the reasoning, where that is part of a second prompt.
_BETWEEN_PASSES = 32


@dataclass(frozen=True, slots=True)
class OutputAsk:
    """What a request says of the length of its answer."""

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
    """An output limit that the proxy writes into a request."""

    tokens: int
    action: Literal["filled", "clamped", "copied"]


def decide_output(ask: OutputAsk, count: Count, limits: Limits) -> OutputLimit | None:
    """Give the limit to write into a request whose prompt fits, or None to leave it as it is."""
    if not limits.sets_output:
        return _as_asked(ask)
    # The tokens left never grow with the prompt, so the longest prompt has the fewest.
    available = _tokens_surely_left(count.longest, count.margin, limits)
    if ask.floor > available:
        raise _floor_too_high(ask, count, available)
    if ask.tokens is not None and ask.tokens <= available:
        return _as_asked(ask)
    if ask.tokens is not None and not limits.clamp:
        raise _limit_too_large(ask.param, ask.tokens, count, available, limits)

    # From here on the proxy chooses the limit, so it must not choose a stump.
    least = least_output(ask, limits)
    if available < least:
        raise _too_little_left(count, available, least, limits)
    if ask.tokens is not None:
        return OutputLimit(available, "clamped")
    tokens = min(_wanted(ask, limits), available)
    return OutputLimit(max(tokens, ask.floor), "filled")


def least_output(ask: OutputAsk, limits: Limits) -> int:
    """Give the tokens that a prompt must leave for its answer, if it is to be admitted."""
    wanted = _wanted(ask, limits)
    if ask.tokens is not None and not limits.clamp:
        return wanted
    return min(limits.min_output or 1, wanted)


def write_limit(body: JsonObject, ask: OutputAsk, tokens: int) -> None:
    """Put an output limit into a parsed body."""
    for field in ask.fields or (ask.param,):
        if "." in field:
            outer, inner = field.split(".")
            body[outer] = {**(body.get(outer) or {}), inner: tokens}
        else:
            body[field] = tokens


def _as_asked(ask: OutputAsk) -> OutputLimit | None:
    if ask.misplaced and ask.tokens is not None:
        return OutputLimit(ask.tokens, "copied")
    return None


def _wanted(ask: OutputAsk, limits: Limits) -> int:
    if ask.tokens is not None:
        return max(ask.tokens, 1)
    return limits.default_max_tokens or ask.unset_means or UNLIMITED


def _tokens_left(prompt_tokens: int, limits: Limits) -> int:
    """The largest output limit that the server takes as it is. It is below 1 if there is none."""
    if limits.block_size:
        blocks = math.ceil(prompt_tokens / limits.block_size)
        return limits.model_len - blocks * limits.block_size
    rest = min(limits.model_len, limits.window.most_with_output) - prompt_tokens
    if limits.window.generates_twice:
        return (rest - _BETWEEN_PASSES) // 2
    if limits.shapes:
        fitting = [shape for shape in limits.shapes if shape.prompt_length >= prompt_tokens]
        return min(rest, max((shape.new_tokens for shape in fitting), default=0))
    return rest


def _tokens_surely_left(prompt_tokens: int, margin: int, limits: Limits) -> int:
    """The same for a count that may be `margin` tokens low, which can cost a block or a shape."""
    less_the_margin = max(_tokens_left(prompt_tokens, limits) - margin, 1)
    return min(less_the_margin, _tokens_left(prompt_tokens + margin, limits))


def _floor_too_high(ask: OutputAsk, count: Count, available: int) -> Refusal:
    return Refusal(
        Code.MIN_TOKENS_TOO_LARGE,
        f"`{ask.floor_param}` needs {ask.floor} tokens of output, "
        f"but a prompt of {count.longest} tokens leaves {available}.",
        param=ask.floor_param,
        limit=available,
    )


def _limit_too_large(
    param: str, tokens: int, count: Count, available: int, limits: Limits
) -> Refusal:
    message = (
        f"`{param}` is {tokens}, but the largest that passes "
        f"with a prompt of {count.longest} tokens is {available}. "
        # Agents read the room from this form, in a message that also says `max_tokens`.
        f"({Code.MAX_TOKENS_TOO_LARGE}, available_tokens: {available}) "
        "Lower it, or start the proxy with --excess-max-tokens clamp."
    )
    a_shorter_prompt_would_do = tokens <= _tokens_surely_left(1, count.margin, limits)
    if a_shorter_prompt_would_do:
        detail = f"it leaves {available} of the {tokens} tokens asked for"
        message += " " + overflow_message(limits.model_len, detail)
    return Refusal(Code.MAX_TOKENS_TOO_LARGE, message, param=param, limit=available)


def _too_little_left(count: Count, available: int, least: int, limits: Limits) -> Refusal:
    detail = (
        f"it has {count.longest} tokens, which leaves {max(available, 0)} for the answer "
        f"where {least} are needed"
    )
    if least > 1:
        detail += " (--min-output-tokens)"
    needed = count.longest + least
    if limits.window.generates_twice:
        needed = limits.model_len + 2 * (least - available)
    excess = Excess(least - available, detail, advice_for(needed, limits))
    return overflow(limits.model_len, excess, None)
