"""Find which record of a data set a prompt is about, whatever surrounds it.

Other records may stand before it as examples, so a prompt belongs to the one that ends last.
White space is ignored, since tasks strip and join it in their own ways.

A record is one or more texts. The first and the last few bytes of every text are its *anchors*, and
one pass over a prompt finds them all. From each anchor the prompt is compared with the texts that
begin or end so. That finds a whole text, and also one that has lost its end, start or middle.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ahocorasick_rs import BytesAhoCorasick

from admission.core.jsonbody import leaves
from admission.counting.prefix import common_length

# The texts of one record.
Texts = tuple[bytes, ...]

# A shorter text could stand in a prompt by chance, so it is also the length of an anchor.
_ANCHOR = 12
# A part of a text tells only if it is this much longer than what the text shares with another.
_LEAST_PART = 24
# Texts are sorted by so many of their last bytes.
_TAIL = 256
# An anchor that comes more often is tried only at its first and its last places.
_MOST_PLACES = 16
# A text that more records share does not tell which of them was cut.
_MOST_SHARING = 8
_WHITE_SPACE = b" \t\n\r\v\f"


class Match(NamedTuple):
    """The record that a prompt is about."""

    digest: str
    # How much of the record the prompt holds. It is 1 only for all of it.
    share: float


class _Seen(NamedTuple):
    """How many bytes of a text a prompt holds, and where they start and end."""

    size: int
    start: int
    end: int

    def lies_within(self, other: "_Seen") -> bool:
        return other.start <= self.start and self.end <= other.end


class _Rank(NamedTuple):
    """A record's claim to a prompt. The fields are compared in their order."""

    end: int
    is_whole: bool
    bytes_seen: int
    bytes_in_all: int
    record: Texts


def texts_of(value: Any) -> Texts:
    """Give the texts in a value, without their white space."""
    texts = []
    for leaf in leaves(value):
        if leaf is None:
            continue
        squeezed = str(leaf).encode(errors="surrogatepass").translate(None, _WHITE_SPACE)
        if squeezed:
            texts.append(squeezed)
    return tuple(texts)


def digest_of(record: Texts) -> str:
    return hashlib.sha256(b" ".join(record)).hexdigest()[:32]


def is_telling(record: Texts) -> bool:
    """Whether a record has a text that is too long to stand in a prompt by chance."""
    return any(len(text) >= _ANCHOR for text in record)


class RecordSearch:
    """An index of the records of a data set."""

    def __init__(self, records: Iterable[Texts]) -> None:
        # The records that have each text.
        self._holders = defaultdict[bytes, list[Texts]](list)
        # A short record is found only where it is all of a message.
        self._short: dict[bytes, Texts] = {}
        for record in dict.fromkeys(records):
            if not is_telling(record):
                self._short[b"".join(record)] = record
            for text in set(record):
                if len(text) >= _ANCHOR:
                    self._holders[text].append(record)
        # In sorted order, the text that a prompt begins or ends most like is found by bisection.
        self._by_head = sorted(self._holders)
        self._by_tail = sorted((text[-_TAIL:][::-1], text) for text in self._holders)
        self._longest = max(map(len, self._holders), default=0)
        self._heads = {text[:_ANCHOR] for text in self._holders}
        self._tails = {text[-_ANCHOR:] for text in self._holders}
        self._anchors = list(self._heads | self._tails)
        self._search = BytesAhoCorasick(self._anchors)

    def owner(self, pieces: Texts) -> Match | None:
        """Find the record that a prompt is about, given the prompt's texts."""
        prompt = b"".join(pieces)
        seen = self._texts_in(prompt)
        ranks = [_rank(record, seen, prompt) for record in self._candidates(seen)]
        if not ranks:
            return self._short_owner(pieces)
        best = max(ranks)
        if best.is_whole:
            return Match(digest_of(best.record), 1)
        share = round(best.bytes_seen / best.bytes_in_all, 2)
        return Match(digest_of(best.record), min(share, 0.99))

    def _short_owner(self, pieces: Texts) -> Match | None:
        for piece in reversed(pieces):
            if piece in self._short:
                return Match(digest_of(self._short[piece]), 1)
        return None

    def _candidates(self, seen: dict[bytes, _Seen]) -> set[Texts]:
        rare = {text for text in seen if len(self._holders[text]) <= _MOST_SHARING}
        records = {record for text in rare for record in self._holders[text]}
        for text in seen.keys() - rare:
            # Some records have no rarer text to be found by.
            if not any(text in record for record in records):
                records.update(self._holders[text])
        return records

    def _texts_in(self, prompt: bytes) -> dict[bytes, _Seen]:
        """Find every text that a prompt holds, whole or in part."""
        wholes = defaultdict[bytes, list[_Seen]](list)
        heads = defaultdict[bytes, list[_Seen]](list)
        tails = defaultdict[bytes, list[_Seen]](list)
        for anchor, start in self._anchors_in(prompt):
            if anchor in self._heads:
                for text, size in self._starting(prompt[start : start + self._longest]):
                    sightings = wholes if size == len(text) else heads
                    sightings[text].append(_Seen(size, start, start + size))
            if anchor in self._tails:
                end = start + _ANCHOR
                for text, size in self._ending(prompt, end):
                    tails[text].append(_Seen(size, end - size, end))

        # Of several sightings, the largest counts, and then the last.
        whole_texts = {text: max(sightings) for text, sightings in wholes.items()}
        parts_of_texts = {}
        for text in heads.keys() | tails.keys():
            parts = [max(ends[text]) for ends in (heads, tails) if text in ends]
            if joined := _joined(text, parts, whole_texts.values()):
                parts_of_texts[text] = joined
        return parts_of_texts | whole_texts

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
        while position and len(rest) >= _ANCHOR:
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


def _rank(record: Texts, seen: dict[bytes, _Seen], prompt: bytes) -> _Rank:
    sightings = [seen[text] for text in record if text in seen]
    short_texts = [text for text in record if len(text) < _ANCHOR and text in prompt]
    bytes_seen = sum(sighting.size for sighting in sightings) + sum(map(len, short_texts))
    bytes_in_all = sum(map(len, record))
    end = max(sighting.end for sighting in sightings)
    return _Rank(end, bytes_seen == bytes_in_all, bytes_seen, bytes_in_all, record)


def _clear_winner(shared: list[tuple[int, bytes]]) -> Iterator[tuple[bytes, int]]:
    """Give the text that shares the most bytes with the prompt, if no other comes near."""
    (size, text), *others = sorted(shared, reverse=True)
    runner_up_size = others[0][0] if others else 0
    if size >= runner_up_size + _LEAST_PART:
        yield text, size


def _joined(text: bytes, parts: list[_Seen], whole_texts: Collection[_Seen]) -> _Seen | None:
    """Add up the head and the tail of a text. A part that is inside a whole text is no sign."""
    parts = [part for part in parts if not any(map(part.lies_within, whole_texts))]
    if not parts:
        return None
    size = min(sum(part.size for part in parts), len(text) - 1)
    return _Seen(size, parts[0].start, max(part.end for part in parts))
