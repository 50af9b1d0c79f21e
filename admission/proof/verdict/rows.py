"""A row for each model and record, which says what became of that record for that model.

Each model is taken alone, so a judge that quotes a record does not vouch for another model. A
record's prompts are found in one of two ways:

    by fingerprint   Its whole prompts are known, from a template or a harness's log.
    by search        `run` has looked for its texts in each prompt (datasets/finder.py).

Either way the record is made of *pieces*, which are its prompts or its texts. It is whole if none
of its prompts was cut or failed, and each piece was read whole. Equal records need a reading each.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from admission.proof.datasets.recordtexts import LEAST_TELLING, LONG_TEXT
from admission.proof.ledger.ledger import UNNAMED, Ledger
from admission.proof.ledger.prompts import Outcome, Prompt, Sighting
from admission.proof.verdict.expected import DataSet, Record, TextOfRecord


class Fate(StrEnum):
    """What became of a record."""

    WHOLE = "whole"
    IN_CHUNKS = "in_chunks"
    PARTIAL = "partial"
    REFUSED = "refused"
    SPOILT = "spoilt"
    ABSENT = "absent"
    UNSENT = "unsent"
    TOO_SHORT = "too_short"
    UNREADABLE = "unreadable"


FATES_IN_WORDS = {
    Fate.WHOLE: "read whole",
    Fate.IN_CHUNKS: "embedded in chunks",
    Fate.PARTIAL: "arrived in part",
    Fate.REFUSED: "refused",
    Fate.SPOILT: "sent, but not read whole",
    Fate.ABSENT: "never sent whole",
    Fate.UNSENT: "never sent",
    Fate.TOO_SHORT: "too short to tell",
    Fate.UNREADABLE: "unreadable in the data set",
}


@dataclass(frozen=True, slots=True)
class Row:
    """One record, for one model."""

    model: str | None
    id: Any
    outcome: Fate
    # For a record that arrived in part, how much of it did.
    share: float | None = None
    # The size of its longest prompt.
    tokens: int | None = None
    answers: int = 0
    # Of those answers, the ones that stopped at the client's own limit, and at any other.
    stopped_by_client: int = 0
    stopped_unasked: int = 0

    @property
    def has_failed(self) -> bool:
        return self.outcome not in (Fate.WHOLE, Fate.IN_CHUNKS)

    @property
    def is_spoilt(self) -> bool:
        """Whether it failed, or an answer to it stopped at a limit that the client did not set."""
        return self.has_failed or self.stopped_unasked > 0


@dataclass
class Comparison:
    """A ledger compared with its data."""

    rows: list[Row] = field(default_factory=list)
    records: int = 0
    # The records that every model has read whole, and those that lm-eval's --limit left out.
    whole_records: int = 0
    left_out_records: int = 0
    is_by_search: bool = False
    # The fields whose texts were due.
    fields: set[str] = field(default_factory=set)
    # For each model, the fingerprints of the prompts that belong to some record.
    matched: dict[str, set[str]] = field(default_factory=dict)
    unmatched_prompts: int = 0
    # The SHA-256 of each file of data, by its name.
    digests: dict[str, str] = field(default_factory=dict)

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.has_failed]


def compare(ledger: Ledger, data_sets: Sequence[DataSet], models: Sequence[str]) -> Comparison:
    """Make the rows of some models."""
    comparison = Comparison()
    matchers = [_Matcher(ledger, model, data_sets) for model in models]
    for data_set in data_sets:
        its_matchers = [matcher for matcher in matchers if matcher.is_to_get(data_set)]
        if not its_matchers:
            continue
        comparison.digests[data_set.name] = data_set.sha256
        comparison.is_by_search |= data_set.is_searched_for
        comparison.records += len(data_set.records)
        comparison.left_out_records += max((data_set.full_size or 0) - len(data_set.records), 0)
        for record in data_set.records:
            name = f"{data_set.label}:{record.id}" if len(data_sets) > 1 else record.id
            rows = [matcher.row_of(record, name) for matcher in its_matchers]
            comparison.rows += rows
            if all(row.outcome is Fate.WHOLE for row in rows):
                comparison.whole_records += 1
    for matcher in matchers:
        comparison.fields |= matcher.due_fields
        comparison.matched[matcher.model] = matcher.matched
        comparison.unmatched_prompts += len(matcher.prompts) - len(matcher.matched)
    return comparison


class _Found(NamedTuple):
    """What a ledger has of one record."""

    fingerprints: list[str]
    # It is the record's fate unless one of those prompts has failed.
    fate: Fate
    share: float | None = None


class _Matcher:
    """Hands out one model's prompts to records."""

    def __init__(self, ledger: Ledger, model: str, data_sets: Sequence[DataSet]) -> None:
        self.model = model
        self.prompts = ledger.models.get(model, {})
        self.matched: set[str] = set()
        self._ledger = ledger
        # How many readings of each piece have been given to records so far.
        self._readings_taken = Counter[Hashable]()
        # The prompts in which each record was found, by the record's digest.
        self._found_in = defaultdict[str, list[str]](list)
        for fingerprint, sighting in ledger.sightings.items():
            if fingerprint in self.prompts:
                self._found_in[sighting.digest].append(fingerprint)
        due_sets = [data_set for data_set in data_sets if self.is_to_get(data_set)]
        records = [record for data_set in due_sets for record in data_set.records]
        self._copies = Counter(map(_key_of, records))
        self.due_fields = self._fields_due_of(records)

    def is_to_get(self, data_set: DataSet) -> bool:
        """Whether this model was to be sent a data set."""
        return data_set.model in (None, self.model) or self.model == UNNAMED

    def row_of(self, record: Record, name: Any) -> Row:
        """Make a record's row, and use up the readings that it needs."""
        if record.digests:
            found = self._by_search(record)
        elif record.forms:
            found = self._by_fingerprint(record)
        else:
            found = _Found([], Fate.UNREADABLE)
        self.matched.update(found.fingerprints)
        prompts = [self.prompts[fingerprint] for fingerprint in found.fingerprints]
        # Equal records have the same prompts, and share their answers.
        copies = self._copies[_key_of(record)]
        return Row(
            self.model or None,
            name,
            _fate_of(found, prompts),
            found.share,
            tokens=max((prompt.tokens for prompt in prompts), default=0) or None,
            answers=_each(sum(prompt.answers for prompt in prompts), copies),
            stopped_by_client=_each(sum(prompt.stopped_by_client for prompt in prompts), copies),
            stopped_unasked=_each(sum(prompt.stopped_unasked for prompt in prompts), copies),
        )

    def _by_fingerprint(self, record: Record) -> _Found:
        known = (key for form in record.forms for key in form if key in self.prompts)
        fingerprints = list(dict.fromkeys(known))
        for form in record.forms:
            readings = {key: self.prompts[key].times_whole for key in form if key in self.prompts}
            if self._take(Counter(form), Counter(readings)):
                return _Found(fingerprints, Fate.WHOLE)
        return _Found(fingerprints, Fate.ABSENT)

    def _by_search(self, record: Record) -> _Found:
        sightings = self._sightings_of(record)
        fingerprints = list(sightings)
        due = [index for index, text in enumerate(record.texts) if self._is_due(text)]
        if not sightings:
            sizes = [record.texts[index].size for index in due]
            is_too_short = bool(sizes) and max(sizes) < LEAST_TELLING
            return _Found([], Fate.TOO_SHORT if is_too_short else Fate.UNSENT)

        cuts = {key: sighting for key, sighting in sightings.items() if sighting.share < 1}
        if self._are_chunks(cuts):
            return _Found(fingerprints, Fate.IN_CHUNKS)
        if cuts:
            return _Found(fingerprints, Fate.PARTIAL, min(cut.share for cut in cuts.values()))

        arrived = set[int]()
        readings = Counter[Hashable]()
        for fingerprint, sighting in sightings.items():
            for index in _whole_texts(record, sighting):
                arrived.add(index)
                times = self.prompts[fingerprint].times_whole * sighting.weight
                readings[record.digests[0], index] += times
        if not arrived.issuperset(due):
            size_arrived = sum(record.texts[index].size for index in arrived.intersection(due))
            size_due = sum(record.texts[index].size for index in due)
            return _Found(fingerprints, Fate.PARTIAL, min(round(size_arrived / size_due, 2), 0.99))
        needed = Counter[Hashable]((record.digests[0], index) for index in due or arrived)
        return _Found(fingerprints, Fate.WHOLE if self._take(needed, readings) else Fate.UNSENT)

    def _take(self, needed: Counter[Any], readings: Counter[Any]) -> bool:
        """Use up the readings that a record needs, if earlier records have left enough."""
        taken = self._readings_taken
        is_enough = all(taken[piece] + times <= readings[piece] for piece, times in needed.items())
        if is_enough:
            taken.update(needed)
        return is_enough

    def _sightings_of(self, record: Record) -> dict[str, Sighting]:
        return {
            fingerprint: self._ledger.sightings[fingerprint]
            for digest in record.digests
            for fingerprint in self._found_in.get(digest, ())
        }

    def _is_due(self, text: TextOfRecord) -> bool:
        return text.is_named or text.field in self.due_fields

    def _are_chunks(self, cuts: dict[str, Sighting]) -> bool:
        """Whether a document's start and its end were embedded apart, as its chunks would be."""
        has_start_and_end = {cut.reaches_an_end for cut in cuts.values()} == {False, True}
        return has_start_and_end and self._ledger.embedded.issuperset(cuts)

    def _fields_due_of(self, records: Sequence[Record]) -> set[str]:
        """Find the fields that --field names, and the others that the run sends this model."""
        due = set[str]()
        with_the_field = Counter[str]()
        with_it_arrived = Counter[str]()
        for record in records:
            due.update(text.field for text in record.texts if text.is_named)
            sightings = self._sightings_of(record).values()
            if not sightings:
                continue
            arrived = [
                record.texts[index]
                for sighting in sightings
                for index in _whole_texts(record, sighting)
            ]
            due.update(text.field for text in arrived if text.size >= LONG_TEXT)
            with_the_field.update(_telling_fields(record.texts))
            with_it_arrived.update(_telling_fields(arrived))
        # A shorter text, such as an answer, can stand in a few prompts by chance.
        for name, count in with_it_arrived.items():
            if 2 * count >= with_the_field[name]:
                due.add(name)
        return due


def _whole_texts(record: Record, sighting: Sighting) -> list[int]:
    if sighting.whole_texts is not None:
        return [index for index in sighting.whole_texts if index < len(record.texts)]
    # Version 2 looked for the named texts alone, and for all of them in one prompt.
    return [index for index, text in enumerate(record.texts) if text.is_named]


def _telling_fields(texts: Sequence[TextOfRecord]) -> set[str]:
    return {text.field for text in texts if text.size >= LEAST_TELLING}


def _fate_of(found: _Found, prompts: list[Prompt]) -> Fate:
    if found.fate is Fate.PARTIAL:
        return found.fate
    failures = {prompt.outcome for prompt in prompts} - {Outcome.WHOLE}
    if Outcome.REFUSED in failures:
        return Fate.REFUSED
    return Fate.SPOILT if failures else found.fate


def _key_of(record: Record) -> Hashable:
    """Give a value that is the same for equal records."""
    return tuple(record.digests), tuple(map(tuple, record.forms))


def _each(total: int, copies: int) -> int:
    return math.ceil(total / copies)
