"""The sizes of many prompts, as percentiles and as a histogram."""

import itertools
import math
from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

_BINS = 10
_BAR_WIDTH = 30
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
# A pile is this many prompts of one size, this share of all, and this many times its neighbours.
_PILE_LEAST = 5
_PILE_SHARE = 0.01
_PILE_HEIGHT = 5
_NEIGHBOURS = 5


class Bin(NamedTuple):
    label: str
    prompts: int
    is_over: bool


def percentiles(sizes: Counter[int]) -> dict[str, int]:
    """Give the usual percentiles by nearest rank, so that each is a size that some prompt has."""
    if not sizes:
        return {}
    ordered = sorted(sizes)
    ranks = list(itertools.accumulate(sizes[size] for size in ordered))
    return {
        name: ordered[bisect_left(ranks, math.ceil(sizes.total() * percent / 100))]
        for name, percent in _PERCENTILES.items()
    }


def in_words(sizes: Counter[int]) -> str:
    figures = ", ".join(f"{name} {size}" for name, size in percentiles(sizes).items())
    return f"Sizes in tokens: {figures}."


def histogram(sizes: Counter[int], limit: int) -> list[Bin]:
    """Make equal bins up to `limit`, and a last one for all that is over it."""
    bin_count = min(_BINS, limit)
    counts = [0] * (bin_count + 1)
    for size, prompts in sizes.items():
        index = max(size * bin_count - 1, 0) // limit
        counts[min(index, bin_count)] += prompts
    bins = [
        Bin(f"up to {limit * (index + 1) // bin_count}", counts[index], is_over=False)
        for index in range(bin_count)
    ]
    return [*bins, Bin(f"over {limit}", counts[bin_count], is_over=True)]


def on_their_own_scale(sizes: Counter[int], limit: int | None) -> list[Bin]:
    """Make bins up to the largest size, or up to the limit if some size is over that."""
    if limit and max(sizes) > limit:
        return histogram(sizes, limit)
    return histogram(sizes, max(sizes))[:-1]


def drawn(bins: list[Bin]) -> list[str]:
    """Draw the bins that are not empty, one to a line."""
    filled = [size_bin for size_bin in bins if size_bin.prompts]
    most = max(size_bin.prompts for size_bin in filled)
    label_width = max(len(size_bin.label) for size_bin in filled)
    count_width = len(str(most))
    lines = []
    for label, prompts, _ in filled:
        bar = "#" * math.ceil(prompts * _BAR_WIDTH / most)
        lines.append(f"{label:>{label_width}}  {prompts:>{count_width}}  {bar}")
    return lines


def pile(sizes: Counter[int]) -> int | None:
    """Find a size that suspiciously many prompts have, as if a client had cut them to it."""
    if not sizes:
        return None
    largest = max(sizes)
    ((commonest, _),) = sizes.most_common(1)
    for size in largest, commonest:
        near = sum(sizes[size + step] + sizes[size - step] for step in range(1, _NEIGHBOURS + 1))
        many = max(_PILE_LEAST, _PILE_HEIGHT * near / _NEIGHBOURS)
        # A client that cuts leaves nothing longer, so even a low pile counts at the top.
        if size != largest:
            many = max(many, _PILE_SHARE * sizes.total())
        if sizes[size] >= many:
            return size
    return None
