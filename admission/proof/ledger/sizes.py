"""The sizes of many prompts, as percentiles and as a histogram."""

import itertools
from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

_BINS = 10
_BAR_WIDTH = 30


class Bin(NamedTuple):
    label: str
    prompts: int
    is_over: bool


def percentiles(sizes: Counter[int]) -> dict[str, int]:
    """By nearest rank, so each is a size that some prompt has."""
    ordered = sorted(sizes)
    ranks = list(itertools.accumulate(sizes[size] for size in ordered))
    shares = {"p50": 50, "p90": 90, "p99": 99, "max": 100} if sizes else {}
    return {
        name: ordered[bisect_left(ranks, -(-sizes.total() * share // 100))]
        for name, share in shares.items()
    }


def in_words(sizes: Counter[int]) -> str:
    found = percentiles(sizes)
    return "Sizes in tokens: " + ", ".join(f"{name} {size}" for name, size in found.items()) + "."


def histogram(sizes: Counter[int], limit: int) -> list[Bin]:
    """Equal bins up to `limit`, and one for all that is over it."""
    bins = min(_BINS, limit)
    counts = [0] * (bins + 1)
    for size, prompts in sizes.items():
        counts[min(max(size * bins - 1, 0) // limit, bins)] += prompts
    within = [Bin(f"up to {limit * (at + 1) // bins}", counts[at], False) for at in range(bins)]
    return [*within, Bin(f"over {limit}", counts[bins], True)]


def on_their_own_scale(sizes: Counter[int], limit: int | None) -> list[Bin]:
    if limit and max(sizes) > limit:
        return histogram(sizes, limit)
    return histogram(sizes, max(sizes))[:-1]


def drawn(bins: list[Bin]) -> list[str]:
    most = max(one.prompts for one in bins)
    label_width, count_width = max(len(one.label) for one in bins), len(str(most))
    bars = ("#" * -(-one.prompts * _BAR_WIDTH // most) for one in bins)
    return [
        f"{one.label:>{label_width}}  {one.prompts:>{count_width}}  {bar}".rstrip()
        for one, bar in zip(bins, bars, strict=True)
    ]
