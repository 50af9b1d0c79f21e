"""Count prompts that share a long head while tokenizing that head only once.

The first prompt is tokenized whole, and of every prompt only a *stretch*, which begins a little
before the prompts part. Where the stretches agree with each other and with the whole across that
point, the rest is subtraction.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from admission.counting.prompts import Encode

_STRETCH_CHARS = 256
# Tokens before the parting that must match. A stretch's first tokens are shaped by its cut edge.
_ANCHOR_TOKENS = 8


@dataclass(frozen=True, slots=True)
class Fan:
    """Prompts held as their common head and each one's tail."""

    head: str
    tails: tuple[str, ...]

    @classmethod
    def of(cls, prompts: Iterable[str]) -> "Fan":
        """Build from at least one prompt, holding no more than two of them whole at a time."""
        remaining = iter(prompts)
        first = next(remaining)
        head = first
        # Where each prompt parts from the head as it then stood, and what follows in that prompt.
        partings = [(len(first), "")]
        for prompt in remaining:
            if not prompt.startswith(head):
                head = head[: common_length(head, prompt)]
            partings.append((len(head), prompt[len(head) :]))
        # The head has shrunk since, and what it lost belongs to the earlier tails.
        tails = tuple(first[len(head) : parting] + rest for parting, rest in partings)
        return cls(head, tails)

    def longest(self) -> str:
        return self.head + max(self.tails, key=len)


async def count_fan(fan: Fan, encode: Encode) -> tuple[list[int], int]:
    """Give each prompt's length in tokens, and how many leading tokens they all share."""
    # How a run of white space is split depends on its very end, so a stretch takes in all of it.
    trailing_space = len(fan.head) - len(fan.head.rstrip())
    stretch_chars = _STRETCH_CHARS + trailing_space
    first_whole: list[int] | None = None
    while len(fan.tails) > 1 and 2 * stretch_chars < len(fan.head):
        texts = [fan.head[-stretch_chars:] + tail for tail in fan.tails]
        if first_whole is None:
            first_whole, *stretches = await encode([fan.head + fan.tails[0], *texts])
        else:
            stretches = await encode(texts)
        shared = _shared_length(stretches)
        compared = len(stretches[0]) - shared + _ANCHOR_TOKENS
        ends_alike = first_whole[-compared:] == stretches[0][-compared:]
        if shared >= 2 * _ANCHOR_TOKENS and ends_alike:
            before = len(first_whole) - len(stretches[0])
            return [before + len(stretch) for stretch in stretches], before + shared
        # It is never a multiple of the last, which a repeating text would defeat.
        stretch_chars = 4 * stretch_chars + 1
    prompts = await encode([fan.head + tail for tail in fan.tails])
    return [len(ids) for ids in prompts], _shared_length(prompts)


def _shared_length(prompts: Sequence[list[int]]) -> int:
    if len(prompts) == 1:
        return 0
    # In sorted order, the first and the last part soonest.
    return common_length(min(prompts), max(prompts))


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Give the length of the start that two sequences share."""
    # Slices compare at the speed of memory, where a loop over the items would take milliseconds.
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
