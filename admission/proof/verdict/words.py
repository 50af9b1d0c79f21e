"""Numbers and lists, as they stand in a sentence."""

from collections.abc import Iterable

_MOST_LISTED = 8


def counted(number: int, noun: str) -> str:
    """Give "1 answer", or "1,200 answers"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(items: Iterable[str]) -> str:
    """Give "a, b and c". A long list ends with the number of those that are left out."""
    shown = list(items)
    if len(shown) > _MOST_LISTED:
        shown[_MOST_LISTED - 1 :] = [f"{len(shown) - _MOST_LISTED + 1:,} more"]
    if len(shown) <= 1:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"
