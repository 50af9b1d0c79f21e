"""Show that a batch of short texts fits, with no count of each.

No token is shorter than a byte, so a text with fewer bytes than the limit fits for sure. Only the
other texts, and the few longest, are counted. The rest are estimated from those few, and the
count is marked inexact. The server has no permission to cut, so it would reject a text that broke
the bound.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from admission.core.count import Basis, Count
from admission.core.endpoint import Measurement, PendingCount
from admission.core.job import Caller
from admission.counting.calls import CALLS_AT_ONCE
from admission.counting.prompts import Prompt, Text
from admission.counting.tokenizing import Tokenizing

# A batch with no more texts than this is counted exactly.
MOST_COUNTED_SINGLY = 16
# A tokenizer puts no more than this many tokens of its own around a text.
_MOST_SPECIAL_TOKENS = 8


def most_tokens_in(text: str) -> int:
    """Give a size that a text cannot pass. A tokenizer may first spell its characters out."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text)
    return len(text.encode(errors="surrogatepass")) + _MOST_SPECIAL_TOKENS


def count_batch(tokenizing: Tokenizing, prompts: Sequence[Prompt], caller: Caller) -> PendingCount:
    """Begin to count the prompts of a request to embed."""
    texts = [prompt for prompt in prompts if isinstance(prompt, Text)]
    has_only_texts = len(texts) == len(prompts)
    is_large = has_only_texts and len(texts) > MOST_COUNTED_SINGLY
    if not is_large or caller.needs_true_size or tokenizing.counts_locally(caller):
        return tokenizing.count(prompts, caller)

    limit = min(caller.least_limit, tokenizing.window_of(caller.model).longest_input)
    bounds = [most_tokens_in(prompt.text) for prompt in texts]
    longest_first = sorted(range(len(texts)), key=bounds.__getitem__, reverse=True)
    in_doubt = [bound for bound in bounds if bound > limit]
    counted = longest_first[: max(len(in_doubt), CALLS_AT_ONCE)]
    if len(counted) == len(texts):
        return tokenizing.count(prompts, caller)
    # One letter shows what the tokenizer puts around each text.
    one_letter = replace(texts[0], text="a")
    pending = tokenizing.count([*(texts[index] for index in counted), one_letter], caller)
    return PendingCount(pending.weight, partial(_finish, pending, bounds, counted))


async def _finish(pending: PendingCount, bounds: list[int], counted: list[int]) -> Measurement:
    measurement = await pending.finish()
    count = measurement.count
    if count.is_lower_bound:
        index = counted[count.index_of_longest]
        return replace(measurement, count=Count.lower_bound(count.longest, index))

    *lengths, of_one_letter = count.prompts
    known = dict(zip(counted, lengths, strict=True))
    special_tokens = of_one_letter - 1
    sizes = [bound - _MOST_SPECIAL_TOKENS for bound in bounds]
    known_tokens = sum(lengths) - special_tokens * len(lengths)
    tokens_per_byte = known_tokens / max(sum(sizes[index] for index in counted), 1)
    # The texts that were counted are the longest, so no estimate is above all of their counts.
    prompts = [
        known.get(index, special_tokens + round(size * tokens_per_byte))
        for index, size in enumerate(sizes)
    ]
    room = sum(bound for index, bound in enumerate(bounds) if index not in known)
    usage_range = range(sum(lengths), sum(lengths) + room + 1)
    estimate = replace(Count.of(prompts, Basis.ESTIMATE), usage_range=usage_range)
    return replace(measurement, count=estimate)
