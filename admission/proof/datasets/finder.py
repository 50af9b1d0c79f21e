"""Find which record of a data set a prompt is about, and how much of it the prompt holds.

textsearch.py finds every text of the data that a prompt holds, whole or in part. Other records may
stand before the prompt's own as examples, so the prompt belongs to the one whose texts end last.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from admission.proof.datasets.recordtexts import LEAST_TELLING, Searchable, Text
from admission.proof.datasets.textsearch import Seen, TextSearch
from admission.proof.ledger.prompts import Sighting

# A text that more records share does not tell which of them a prompt is about.
_MOST_SHARING = 8


class _Rank(NamedTuple):
    """A record's claim to a prompt. The fields are compared in their order."""

    # The end and the size of each text that it is known by, from the last in the prompt back.
    sightings: list[tuple[int, int]]
    # These settle it between records that differ only in other fields, or in short texts.
    bytes_seen: int
    share: float
    whole_texts: int
    digest: str


class RecordSearch:
    """An index of the records of a data set."""

    def __init__(self, records: Iterable[Searchable]) -> None:
        self._records = {record.digests[0]: record for record in records}
        # The digests of the records that are known by each text.
        self._holders = defaultdict[bytes, list[str]](list)
        # A short text is found only where it is all of a message.
        self._short: dict[bytes, str] = {}
        telling_texts = set[bytes]()
        for digest, record in self._records.items():
            telling_texts.update(text.content for text in record.texts if _is_telling(text))
            known_by = _known_by(record)
            for content in {text.content for text in known_by if _is_telling(text)}:
                self._holders[content].append(digest)
            for content in _short_forms(known_by):
                self._short[content] = digest
        self._search = TextSearch(telling_texts)

    def sighting(self, pieces: Sequence[bytes], weight: int = 1) -> Sighting | None:
        """Find the record that a prompt is about, given the prompt's texts."""
        prompt = b"".join(pieces)
        seen = self._search.texts_in(prompt)
        candidates = self._candidates(seen)
        if not candidates:
            short_owners = [self._short[piece] for piece in pieces if piece in self._short]
            candidates = set(short_owners[-1:])
        if not candidates:
            return None
        sightings = {key: _sighting(self._records[key], seen, prompt, weight) for key in candidates}
        best = max(_rank(self._records[key], seen, sightings[key]) for key in candidates)
        return sightings[best.digest]

    def _candidates(self, seen: dict[bytes, Seen]) -> set[str]:
        holders = [self._holders[text] for text in seen if text in self._holders]
        candidates = set[str]()
        # The rarer texts come first. Some records have no rare text to be found by.
        for digests in sorted(holders, key=len):
            if len(digests) <= _MOST_SHARING or candidates.isdisjoint(digests):
                candidates.update(digests)
        return candidates


def _is_telling(text: Text) -> bool:
    return len(text.content) >= LEAST_TELLING


def _known_by(record: Searchable) -> Sequence[Text]:
    """Give the texts that make a prompt this record's. With no --field, all of them do."""
    return [text for text in record.texts if text.is_named] or record.texts


def _short_forms(texts: Sequence[Text]) -> list[bytes]:
    """Give what a message may consist of, for a record that has no telling text in it."""
    if not any(text.is_named for text in texts):
        return [text.content for text in texts if not _is_telling(text)]
    if any(map(_is_telling, texts)):
        return []
    return [b"".join(text.content for text in texts)]


def _sighting(record: Searchable, seen: dict[bytes, Seen], prompt: bytes, weight: int) -> Sighting:
    whole_texts = []
    bytes_seen = bytes_due = 0
    reaches_an_end = False
    for index, text in enumerate(record.texts):
        size = len(text.content)
        size_seen = 0
        if text.content in seen:
            size_seen = seen[text.content].size
            reaches_an_end |= size_seen < size and seen[text.content].has_its_end
        elif not _is_telling(text) and text.content in prompt:
            size_seen = size
        if size_seen == size:
            whole_texts.append(index)
        must_be_here = text.is_named and not text.is_item
        if size_seen or must_be_here:
            bytes_seen += size_seen
            bytes_due += size
    share = 1.0
    if bytes_seen < bytes_due:
        share = min(round(bytes_seen / bytes_due, 2), 0.99)
    return Sighting(record.digests[0], share, weight, whole_texts, reaches_an_end)


def _rank(record: Searchable, seen: dict[bytes, Seen], sighting: Sighting) -> _Rank:
    found = [seen[text.content] for text in _known_by(record) if text.content in seen]
    sightings = sorted(((part.end, part.size) for part in found), reverse=True)
    bytes_seen = sum(seen[text.content].size for text in record.texts if text.content in seen)
    return _Rank(
        sightings, bytes_seen, sighting.share, len(sighting.whole_texts or ()), sighting.digest
    )
