"""Whether a prompt fits."""

from functools import lru_cache
from typing import NamedTuple

from admission.errors import Code, Refusal, invalid, overflow
from admission.policy.limits import MAX_PROMPTS, Count, Limits


class Ceiling(NamedTuple):
    longest_prompt: int
    # The number that the operator knows this limit by.
    limit: int
    name: str


@lru_cache(maxsize=32)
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
        hardware.append(Ceiling(size, size, "the last whole block that leaves room for output"))
    else:
        hardware.append(Ceiling(length - 1, length, "the model length less one token of output"))
    if limits.shapes:
        size = max(shape.prompt_length for shape in limits.shapes)
        hardware.append(Ceiling(size, size, "the longest warmup shape"))
    tightest = min(hardware)
    if limits.cap <= tightest.longest_prompt - margin:
        return Ceiling(limits.cap, limits.cap, "the cap")
    name = f"{tightest.name}, less {margin} for an unconfirmed count" if margin else tightest.name
    return Ceiling(tightest.longest_prompt - margin, tightest.limit, name)


def check_length(count: Count, limits: Limits, *, generates: bool, param: str | None) -> None:
    allowed = ceiling(limits, generates=generates, margin=count.margin)
    if count.at_least or count.longest > allowed.longest_prompt:
        verb = "has at least" if count.at_least else "has" if count.exact else "is put at"
        detail = (
            f"it {verb} {count.longest} tokens where {allowed.longest_prompt} fit ({allowed.name})"
        )
        raise overflow(allowed.limit, count.longest - allowed.longest_prompt, detail, param)


def check_total(count: Count, limits: Limits, param: str) -> None:
    if count.total > limits.total_cap:
        verb = "have" if count.exact else "are put at"
        detail = (
            f"the record and all its questions {verb} {count.total} tokens "
            f"where {limits.total_cap} fit (the total cap)"
        )
        raise overflow(limits.total_cap, count.total - limits.total_cap, detail, param)


def check_prompt_count(prompts: int, param: str) -> None:
    if prompts > MAX_PROMPTS:
        raise invalid(f"`{param}` makes {prompts} prompts; the limit is {MAX_PROMPTS}.", param)


class Truncation(NamedTuple):
    """A request's leave to cut its prompt to `keep` tokens, or to whatever fits if negative."""

    param: str
    keep: int


def check_truncation(asked: Truncation, count: Count, limits: Limits, output: int) -> None:
    fits = limits.model_len - (output if limits.cuts_for_output else 0)
    keep = asked.keep if asked.keep >= 0 else fits
    if count.longest + count.margin > keep:
        raise Refusal(
            Code.TRUNCATION_REFUSED,
            f"`{asked.param}` would let the server keep only {max(keep, 0)} of the prompt's "
            f"{count.longest} tokens. Send the request without it.",
            param=asked.param,
        )
