"""Find which of many texts a prompt holds, whole or in part.

The first and the last few bytes of every text are its *anchors*, and one pass over a prompt finds
them all. From each anchor the prompt is compared with the texts that begin or end so. That finds a
whole text, and also one that has lost its end, its start or its middle.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick

from admission.counting.prefix import common_length
from admission.proof.datasets.recordtexts import LEAST_TELLING

# Shorter anchors would match by chance, which takes time. A shorter text is its own anchor.
_ANCHOR = 24
# A part tells only if so many of its bytes are explained by no other text.
_LEAST_PART = 24
# Texts are sorted by so many of their last bytes.
_TAIL = 256
# An anchor that comes more often is tried only at its first and its last places.
_MOST_PLACES = 16


class Seen(NamedTuple):
    """How many bytes of a text a prompt holds, and where they start and end."""

    size: int
    start: int
    end: int
    has_its_end: bool

    def bytes_outside(self, other: "Seen") -> int:
        overlap = min(self.end, other.end) - max(self.start, other.start)
        return self.size - max(overlap, 0)


class TextSearch:
    """An index of texts, each of which is long enough to tell."""

    def __init__(self, texts: Collection[bytes]) -> None:
        # In sorted order, the text that a prompt begins or ends most like is found by bisection.
        self._by_head = sorted(texts)
        self._by_tail = sorted((text[-_TAIL:][::-1], text) for text in texts)
        self._longest = max(map(len, texts), default=0)
        self._heads = {text[:_ANCHOR] for text in texts}
        self._tails = {text[-_ANCHOR:] for text in texts}
        self._anchors = list(self._heads | self._tails)
        self._search = BytesAhoCorasick(self._anchors)

    def texts_in(self, prompt: bytes) -> dict[bytes, Seen]:
        """Find every text that a prompt holds, whole or in part."""
        wholes = defaultdict[bytes, list[Seen]](list)
        heads = defaultdict[bytes, list[Seen]](list)
        tails = defaultdict[bytes, list[Seen]](list)
        for anchor, start in self._anchors_in(prompt):
            if anchor in self._heads:
                for text, size in self._starting(prompt[start : start + self._longest]):
                    is_whole = size == len(text)
                    sightings = wholes if is_whole else heads
                    sightings[text].append(Seen(size, start, start + size, has_its_end=is_whole))
            if anchor in self._tails:
                end = start + len(anchor)
                for text, size in self._ending(prompt, end):
                    tails[text].append(Seen(size, end - size, end, has_its_end=True))

        every_whole = [seen for sightings in wholes.values() for seen in sightings]
        # Of several sightings, the largest counts, and then the last.
        found = {text: max(sightings) for text, sightings in wholes.items()}
        for text in (heads.keys() | tails.keys()) - wholes.keys():
            parts = [max(ends[text]) for ends in (heads, tails) if text in ends]
            if joined := _joined(text, parts, every_whole):
                found[text] = joined
        return found

    def _anchors_in(self, prompt: bytes) -> Iterator[tuple[bytes, int]]:
        """Give each anchor that a prompt has, with where it starts."""
        starts_of = defaultdict[bytes, list[int]](list)
        for index, start, _ in self._search.find_matches_as_indexes(prompt, overlapping=True):
            starts_of[self._anchors[index]].append(start)
        for anchor, starts in starts_of.items():
            if len(starts) > 2 * _MOST_PLACES:
                starts = starts[:_MOST_PLACES] + starts[-_MOST_PLACES:]
            for start in starts:
                yield anchor, start

    def _starting(self, rest: bytes) -> Iterator[tuple[bytes, int]]:
        """Give each text that `rest` starts with, and the one that it starts with a part of."""
        position = bisect_right(self._by_head, rest)
        neighbours = self._by_head[max(position - 2, 0) : position + 2]
        yield from _clear_winner([(common_length(text, rest), text) for text in neighbours])
        # A text that `rest` starts with sorts before it, and a shorter such text before that.
        while position and len(rest) >= LEAST_TELLING:
            text = self._by_head[position - 1]
            size = common_length(text, rest)
            if size == len(text):
                yield text, size
                size -= 1
            rest = rest[:size]
            position = bisect_right(self._by_head, rest, hi=position - 1)

    def _ending(self, prompt: bytes, end: int) -> Iterator[tuple[bytes, int]]:
        """Give the text whose last part the prompt has just before `end`."""
        backwards = prompt[max(end - self._longest, 0) : end][::-1]
        position = bisect_left(self._by_tail, (backwards[:_TAIL],))
        neighbours = [text for _, text in self._by_tail[max(position - 2, 0) : position + 2]]
        return _clear_winner([(common_length(text[::-1], backwards), text) for text in neighbours])


def _clear_winner(shared: list[tuple[int, bytes]]) -> Iterator[tuple[bytes, int]]:
    """Give the text that shares the most bytes with the prompt, if no other comes near."""
    (size, text), *others = sorted(shared, reverse=True)
    runner_up_size = others[0][0] if others else 0
    if size >= runner_up_size + _LEAST_PART:
        yield text, size


def _joined(text: bytes, parts: list[Seen], wholes: list[Seen]) -> Seen | None:
    """Add up the head and the tail of a text. A part that is mostly another text is no sign."""
    parts = [
        part for part in parts if all(part.bytes_outside(whole) >= _LEAST_PART for whole in wholes)
    ]
    if not parts:
        return None
    size = min(sum(part.size for part in parts), len(text) - 1)
    end = max(part.end for part in parts)
    return Seen(size, parts[0].start, end, has_its_end=parts[-1].has_its_end)
