"""Count prompts that share a long head while tokenizing that head only once.

The first prompt is tokenized whole, and every prompt from a little before they part. Where those
windows agree with each other and with the whole across the parting, the rest is subtraction.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from admission.counting.prompts import Encode

_WINDOW_CHARS = 256
# Tokens before the parting that must match. A window's first tokens are shaped by its cut edge.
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
        head = first = next(remaining)
        pieces = [(len(first), "")]
        for prompt in remaining:
            if not prompt.startswith(head):
                head = head[: common_length(head, prompt)]
            pieces.append((len(head), prompt[len(head) :]))
        return cls(head, tuple(first[len(head) : split] + rest for split, rest in pieces))

    def longest(self) -> str:
        return self.head + max(self.tails, key=len)


async def count_fan(fan: Fan, encode: Encode) -> tuple[list[int], int]:
    """Each prompt's length in tokens, and how many leading tokens they all share."""
    # How a run of white space is split depends on its very end, so a window takes in all of it.
    reach = _WINDOW_CHARS + len(fan.head) - len(fan.head.rstrip())
    whole: list[int] | None = None
    while len(fan.tails) > 1 and 2 * reach < len(fan.head):
        texts = [fan.head[-reach:] + tail for tail in fan.tails]
        if whole is None:
            whole, *windows = await encode([fan.head + fan.tails[0], *texts])
        else:
            windows = await encode(texts)
        shared = _shared_length(windows)
        checked = len(windows[0]) - shared + _ANCHOR_TOKENS
        if shared >= 2 * _ANCHOR_TOKENS and whole[-checked:] == windows[0][-checked:]:
            before = len(whole) - len(windows[0])
            return [before + len(window) for window in windows], before + shared
        reach = 4 * reach + 1  # never a multiple of the last, which a repeating text would defeat
    prompts = await encode([fan.head + tail for tail in fan.tails])
    return [len(ids) for ids in prompts], _shared_length(prompts)


def _shared_length(prompts: Sequence[list[int]]) -> int:
    # In sorted order, the first and the last part soonest.
    return common_length(min(prompts), max(prompts)) if len(prompts) > 1 else 0


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Bisect on slices, which compare at memory speed where a loop would take milliseconds."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
