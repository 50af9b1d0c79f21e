"""Whether a prompt fits."""

from collections.abc import Callable
from typing import NamedTuple

from admission.core.count import Count
from admission.core.errors import Code, Refusal, invalid, overflow
from admission.core.limits import MAX_PROMPTS, Limits

# Told which side to cut, vLLM first slices a text to the model's length times its vocabulary's
# longest entry, in characters. No route reports that entry; in subword vocabularies it is longer
# than this.
_SURE_CHARS_PER_TOKEN = 12


class Ceiling(NamedTuple):
    longest_prompt: int
    # The number that the operator knows this limit by.
    limit: int
    name: str


def ceiling(limits: Limits, *, generates: bool, margin: int = 0) -> Ceiling:
    """The tightest limit on one prompt."""
    length = limits.model_len
    hardware = []
    if not generates:
        hardware.append(Ceiling(length, length, "the model length"))
        if limits.pooling_len:
            size = limits.pooling_len
            hardware.append(Ceiling(size, size, "the longest pooling shape"))
    elif limits.block_size:
        size = (length - 1) // limits.block_size * limits.block_size
        hardware.append(Ceiling(size, size, "the last whole block that leaves tokens for output"))
    else:
        hardware.append(Ceiling(length - 1, length, "the model length less one token of output"))
    if limits.shapes:
        size = max(shape.prompt_length for shape in limits.shapes)
        hardware.append(Ceiling(size, size, "the longest warmup shape"))
    if limits.window.input_len:
        size, name = limits.window.input_len
        hardware.append(Ceiling(size, size, name))
    tightest = min(hardware)
    if limits.cap <= tightest.longest_prompt - margin:
        return Ceiling(limits.cap, limits.cap, limits.cap_name)
    name = f"{tightest.name}, less {margin} for an unconfirmed count" if margin else tightest.name
    return Ceiling(tightest.longest_prompt - margin, tightest.limit, name)


def check_length(
    count: Count,
    limits: Limits,
    *,
    generates: bool,
    param: str | None,
    name_of: Callable[[int], str | None] | None = None,
    output: int = 0,
) -> None:
    """`name_of` gives the client's name for the prompt at an index. `output` must fit beside it."""
    allowed = ceiling(limits, generates=generates, margin=count.margin)
    longest, fit = count.longest, allowed.longest_prompt
    if longest > fit:
        name = name_of and name_of(count.prompts.index(longest))
        verb = "has at least" if count.at_least else "has" if count.exact else "is put at"
        detail = f"{f'`{name}`' if name else 'it'} {verb} {longest} tokens where {fit} fit"
        advice = advice_for(longest + (output or generates), limits)
        raise overflow(allowed.limit, longest - fit, f"{detail} ({allowed.name})", param, advice)


def advice_for(needed: int, limits: Limits) -> str:
    """What would admit a prompt and its output, of so many tokens together."""
    window, sentences = limits.window, []
    if needed > limits.cap + 1 and "--cap" in limits.cap_name:
        sentences.append("To lift the cap, start the proxy with --cap auto.")
    if window.advice and needed > (window.input_len or [window.model_len])[0]:
        sentences.append(window.advice(needed))
    return " ".join(sentences)


def check_total(count: Count, limits: Limits, param: str) -> None:
    if count.total > limits.total_cap:
        verb = "have" if count.exact else "are put at"
        detail = (
            f"the state and all its questions {verb} {count.total} tokens "
            f"where {limits.total_cap} fit (the total cap, which --total-cap sets)"
        )
        raise overflow(limits.total_cap, count.total - limits.total_cap, detail, param)


def check_prompt_count(prompts: int, param: str, limit: int = MAX_PROMPTS) -> None:
    if prompts > limit:
        raise invalid(f"`{param}` makes {prompts} prompts; the limit is {limit}.", param)


class Truncation(NamedTuple):
    """A request's leave to cut each prompt to `keep` tokens, or to whatever fits if negative."""

    param: str
    keep: int
    # The field that names a side to cut, if one does, and the characters in the longest prompt.
    side: tuple[str, int] | None = None


def check_truncation(
    asked: Truncation,
    count: Count,
    limits: Limits,
    output: int,
    name_of: Callable[[int], str | None],
) -> None:
    length = limits.window.input_len[0] if limits.window.input_len else limits.model_len
    fits = length - (output if limits.window.cuts_for_output else 0)
    keep = asked.keep if asked.keep >= 0 else fits
    if count.longest + count.margin > keep:
        name = name_of(count.prompts.index(count.longest))
        raise would_keep(asked.param, max(keep, 0), count.longest, name)
    if asked.side and asked.side[1] > (sure := length * _SURE_CHARS_PER_TOKEN):
        param, chars = asked.side
        raise Refusal(
            Code.TRUNCATION_REFUSED,
            f"`{param}` lets the server slice a prompt by characters before it counts tokens. "
            f"This one has {chars}, and only {sure} are sure to be kept. "
            "Send the request without it.",
            param=param,
        )


def would_keep(param: str, keep: int, tokens: int, name: str | None) -> Refusal:
    whose = f"the {tokens} tokens of `{name}`" if name else f"the prompt's {tokens} tokens"
    return Refusal(
        Code.TRUNCATION_REFUSED,
        f"`{param}` would let the server keep only {keep} of {whose}. "
        "Send the request without it, or with less text.",
        param=param,
    )
