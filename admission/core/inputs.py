"""Whether a request's prompts fit."""

from typing import NamedTuple

from admission.core.count import Count
from admission.core.errors import Code, Excess, Refusal, invalid, overflow
from admission.core.limits import MAX_PROMPTS, Limits

# Told which side to cut, vLLM first slices a text to the model's length times its vocabulary's
# longest entry, in characters. No route reports that entry; in subword vocabularies it is longer
# than this.
_SURE_CHARS_PER_TOKEN = 12


class Ceiling(NamedTuple):
    """A limit on one prompt."""

    longest_prompt: int
    # The number that the operator knows this limit by.
    limit: int
    name: str
    is_a_cap: bool = False


def ceiling(limits: Limits, *, generates: bool, margin: int = 0) -> Ceiling:
    """Give the tightest limit on one prompt. `margin` is kept free below the server's limits."""
    tightest = min(_servers_ceilings(limits, generates))
    longest_prompt = tightest.longest_prompt - margin
    if limits.cap <= longest_prompt:
        return Ceiling(limits.cap, limits.cap, limits.cap_name, is_a_cap=True)
    name = tightest.name
    if margin:
        name += f", less {margin} for an unconfirmed count"
    return Ceiling(longest_prompt, tightest.limit, name)


def _servers_ceilings(limits: Limits, generates: bool) -> list[Ceiling]:
    length = limits.model_len
    ceilings = []
    if not generates:
        ceilings.append(Ceiling(length, length, "the model length"))
        if limits.pooling_len:
            size = limits.pooling_len
            ceilings.append(Ceiling(size, size, "the longest pooling shape"))
    elif limits.block_size:
        size = (length - 1) // limits.block_size * limits.block_size
        ceilings.append(Ceiling(size, size, "the last whole block that leaves tokens for output"))
    else:
        ceilings.append(Ceiling(length - 1, length, "the model length less one token of output"))
    if limits.shapes:
        size = max(shape.prompt_length for shape in limits.shapes)
        ceilings.append(Ceiling(size, size, "the longest warmup shape"))
    if limits.window.input_limit:
        size, name = limits.window.input_limit
        ceilings.append(Ceiling(size, size, name))
    return ceilings


def check_length(
    count: Count, limits: Limits, *, least_output: int, param: str | None, name: str | None = None
) -> None:
    """Raise if the longest prompt does not fit.

    `least_output` is what the advice must leave room for, and is 0 if nothing is generated. `name`
    is the client's name for that prompt, if the request has several.
    """
    allowed = ceiling(limits, generates=least_output > 0, margin=count.margin)
    over = count.longest - allowed.longest_prompt
    if over <= 0:
        return
    subject = f"`{name}`" if name else "it"
    detail = (
        f"{subject} {_verb_for(count)} {count.longest} tokens "
        f"where {allowed.longest_prompt} fit ({allowed.name})"
    )
    advice = advice_for(count.longest + least_output, limits)
    if least_output == 0:
        advice = f"Split it into shorter texts. {advice}".rstrip()
    raise overflow(allowed.limit, Excess(over, detail, advice, allowed.is_a_cap), param)


def _verb_for(count: Count) -> str:
    if count.is_lower_bound:
        return "has at least"
    return "has" if count.exact else "is put at"


def advice_for(needed: int, limits: Limits) -> str:
    """Say what would admit a prompt and its output, of so many tokens together."""
    window = limits.window
    sentences = []
    # The cap does not count the one token of output that every prompt needs.
    is_over_the_cap = needed - 1 > limits.cap and not limits.cap_is_clients_own
    the_server_could_take_it = needed <= window.longest_input or window.advice is not None
    if is_over_the_cap and the_server_could_take_it:
        sentences.append("To lift the cap, start the proxy with --cap auto.")
    if needed > limits.model_len and limits.model_len < window.model_len:
        sentences.append("The proxy's own --max-model-len is below the server's; leave it out.")
    if window.advice and needed > window.longest_input:
        sentences.append(window.advice(needed))
    return " ".join(sentences)


def check_total(count: Count, limits: Limits, param: str) -> None:
    """Raise if a decision's prompts together pass the total cap."""
    if count.total > limits.total_cap:
        verb = "have" if count.exact else "are put at"
        detail = (
            f"the state and all its questions {verb} {count.total} tokens "
            f"where {limits.total_cap} fit (the total cap, which --total-cap sets)"
        )
        excess = Excess(count.total - limits.total_cap, detail, is_over_a_cap=True)
        raise overflow(limits.total_cap, excess, param)


def check_prompt_count(prompts: int, param: str, limit: int = MAX_PROMPTS) -> None:
    """Raise if a request has too many prompts."""
    if prompts > limit:
        raise invalid(f"`{param}` makes {prompts} prompts; the limit is {limit}.", param)


class Slicing(NamedTuple):
    """A field that names a side to cut, and the characters in the request's longest prompt."""

    param: str
    characters: int


class Truncation(NamedTuple):
    """A request's leave to cut each prompt to `keep` tokens, or to whatever fits if negative."""

    param: str
    keep: int
    slicing: Slicing | None = None


def check_truncation(
    asked: Truncation, count: Count, limits: Limits, output: int, name: str | None
) -> None:
    """Raise if the server would cut something, were it given the request as it came."""
    window = limits.window
    length = window.input_limit.tokens if window.input_limit else limits.model_len
    keep = asked.keep
    if keep < 0:
        keep = length - output if window.cuts_for_output else length
    if count.longest + count.margin > keep:
        raise would_keep(asked.param, max(keep, 0), count.longest, name)

    surely_kept = length * _SURE_CHARS_PER_TOKEN
    if asked.slicing and asked.slicing.characters > surely_kept:
        param, characters = asked.slicing
        raise Refusal(
            Code.TRUNCATION_REFUSED,
            f"`{param}` lets the server slice a prompt by characters before it counts tokens. "
            f"This one has {characters}, and only {surely_kept} are sure to be kept. "
            "Send the request without it.",
            param=param,
        )


def would_keep(param: str, keep: int, tokens: int, name: str | None) -> Refusal:
    """Make the refusal for a field that would cut a prompt."""
    whose = f"the {tokens} tokens of `{name}`" if name else f"the prompt's {tokens} tokens"
    return Refusal(
        Code.TRUNCATION_REFUSED,
        f"`{param}` would let the server keep only {keep} of {whose}. "
        "Send the request without it, or with less text.",
        param=param,
    )
