"""Find which record of a data set a prompt is about, whatever surrounds it.

Other records may stand before it as examples, so a prompt belongs to the one that ends last.
White space is ignored, since tasks strip and join it in their own ways.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
_TAIL = 256
# An anchor that comes more often is tried only at its first and its last places.
_MOST_PLACES = 16
# A text that more records share does not tell which of them was cut.
_MOST_SHARING = 8
_WHITE_SPACE = b" \t\n\r\v\f"


class Match(NamedTuple):
    digest: str
    # How much of the record the prompt holds. It is 1 only for all of it.
    share: float


class _Seen(NamedTuple):
    """How many bytes of a text a prompt holds, and where they start and end."""

    size: int
    start: int
    end: int


def texts_of(value: Any) -> Texts:
    said = (str(leaf) for leaf in leaves(value) if leaf is not None)
    squeezed = (one.encode(errors="surrogatepass").translate(None, _WHITE_SPACE) for one in said)
    return tuple(filter(None, squeezed))


def digest_of(record: Texts) -> str:
    return hashlib.sha256(b" ".join(record)).hexdigest()[:32]


def is_telling(record: Texts) -> bool:
    return any(len(text) >= _ANCHOR for text in record)


class RecordSearch:
    def __init__(self, records: Iterable[Texts]) -> None:
        self._holders = defaultdict[bytes, list[Texts]](list)
        # A short record is found only where it is all of a message.
        self._short: dict[bytes, Texts] = {}
        for record in dict.fromkeys(records):
            if not is_telling(record):
                self._short[b"".join(record)] = record
            for text in {text for text in record if len(text) >= _ANCHOR}:
                self._holders[text].append(record)
        # In sorted order, the text that a prompt begins or ends most like is found by bisection.
        self._by_head = sorted(self._holders)
        self._by_tail = sorted((text[: -_TAIL - 1 : -1], text) for text in self._holders)
        self._longest = max(map(len, self._holders), default=0)
        self._heads = {text[:_ANCHOR] for text in self._holders}
        self._tails = {text[-_ANCHOR:] for text in self._holders}
        self._anchors = list(self._heads | self._tails)
        self._search = BytesAhoCorasick(self._anchors)

    def owner(self, pieces: Texts) -> Match | None:
        prompt = b"".join(pieces)
        seen = self._texts_in(prompt)
        ranked = []
        for record in self._candidates(seen):
            found = [seen[text] for text in record if text in seen]
            short = sum(len(text) for text in record if len(text) < _ANCHOR and text in prompt)
            size, whole = short + sum(one.size for one in found), sum(map(len, record))
            ranked.append((max(one.end for one in found), size == whole, size, whole, record))
        if not ranked:
            record = next((self._short[one] for one in pieces[::-1] if one in self._short), ())
            return Match(digest_of(record), 1) if record else None
        _, is_whole, size, whole, record = max(ranked)
        return Match(digest_of(record), 1 if is_whole else min(round(size / whole, 2), 0.99))

    def _candidates(self, seen: dict[bytes, _Seen]) -> set[Texts]:
        rare = {text for text in seen if len(self._holders[text]) <= _MOST_SHARING}
        found = {record for text in rare for record in self._holders[text]}
        for text in seen.keys() - rare:
            # Some records have no rarer text to be found by.
            if not any(text in record for record in found):
                found.update(self._holders[text])
        return found

    def _texts_in(self, prompt: bytes) -> dict[bytes, _Seen]:
        places = defaultdict[bytes, list[int]](list)
        for index, start, _ in self._search.find_matches_as_indexes(prompt, overlapping=True):
            places[self._anchors[index]].append(start)
        whole: dict[bytes, _Seen] = {}
        heads: dict[bytes, _Seen] = {}
        tails: dict[bytes, _Seen] = {}
        for anchor, starts in places.items():
            for start in (*starts[:_MOST_PLACES], *starts[_MOST_PLACES:][-_MOST_PLACES:]):
                if anchor in self._heads:
                    for text, size in self._starting(prompt[start : start + self._longest]):
                        _keep(whole if size == len(text) else heads, text, size, start)
                if anchor in self._tails:
                    for text, size in self._ending(prompt, end := start + _ANCHOR):
                        _keep(tails, text, size, end - size)
        return _joined(heads, tails, whole.values()) | whole

    def _starting(self, rest: bytes) -> Iterator[tuple[bytes, int]]:
        """Each text that `rest` starts with, and the one that it starts with a part of."""
        at = bisect_right(self._by_head, rest)
        near = self._by_head[max(at - 2, 0) : at + 2]
        yield from _alone([(common_length(text, rest), text) for text in near])
        while at and len(rest) >= _ANCHOR:
            text = self._by_head[at - 1]
            if (size := common_length(text, rest)) == len(text):
                yield text, size
                size -= 1
            rest = rest[:size]
            at = bisect_right(self._by_head, rest, hi=at - 1)

    def _ending(self, prompt: bytes, end: int) -> Iterator[tuple[bytes, int]]:
        before = prompt[max(end - self._longest, 0) : end][::-1]
        at = bisect_left(self._by_tail, (before[:_TAIL],))
        near = self._by_tail[max(at - 2, 0) : at + 2]
        return _alone([(common_length(text[::-1], before), text) for _, text in near])


def _alone(shared: list[tuple[int, bytes]]) -> Iterator[tuple[bytes, int]]:
    """The text that shares the most, if no other comes near."""
    (size, text), (second, _), *_ = sorted([*shared, (0, b"")], reverse=True)
    if size >= second + _LEAST_PART:
        yield text, size


def _keep(found: dict[bytes, _Seen], text: bytes, size: int, start: int) -> None:
    found[text] = max(_Seen(size, start, start + size), found.get(text, _Seen(0, 0, 0)))


def _joined(
    heads: dict[bytes, _Seen], tails: dict[bytes, _Seen], whole: Iterable[_Seen]
) -> dict[bytes, _Seen]:
    """A text may have lost its end, its start or its middle. A part of a whole one is no sign."""
    spans: Sequence[_Seen] = list(whole)
    found = {}
    for text in heads.keys() | tails.keys():
        parts = [one[text] for one in (heads, tails) if text in one]
        if parts := [
            p for p in parts if not any(s.start <= p.start and p.end <= s.end for s in spans)
        ]:
            size = min(sum(part.size for part in parts), len(text) - 1)
            found[text] = _Seen(size, parts[0].start, max(part.end for part in parts))
    return found
