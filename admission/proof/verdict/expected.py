"""The records that a run was to send, in the form in which a ledger can show them.

This holds ids and digests, and no text. So `run` keeps it in the ledger, and `report` can judge
that ledger again, alone or with those of other shards, without the data.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from admission.core.errors import BadSetting
from admission.core.jsonbody import JsonObject


class TextOfRecord(NamedTuple):
    """One of the texts that the search looks for."""

    field: str
    size: int
    # --field names it. Any other text is due only if the run turns out to send its field.
    is_named: bool


@dataclass(slots=True)
class Record:
    """One record. It is unreadable if it has neither forms nor digests."""

    # Its own id, or else its number.
    id: Any
    # Where its whole prompts are known: their fingerprints, in each form that they were sent in.
    forms: list[list[str]] = field(default_factory=list)
    # Where it is searched for: the digests that a ledger may have for it, and its texts.
    digests: list[str] = field(default_factory=list)
    texts: list[TextOfRecord] = field(default_factory=list)


@dataclass
class DataSet:
    """One file or folder of records."""

    name: str
    sha256: str
    # It goes before each record's id, if there are several data sets.
    label: str
    # Its records are searched for, so what surrounds them in a prompt is not proved.
    is_searched_for: bool
    records: list[Record]
    # From lm-eval: the model that these samples are for, and the task's size before --limit.
    model: str | None = None
    full_size: int | None = None


_DATA_SETS = TypeAdapter(list[DataSet])


def stored(data_sets: list[DataSet]) -> list[JsonObject]:
    """Give data sets as a ledger holds them."""
    return list(_DATA_SETS.dump_python(data_sets, exclude_defaults=True))


def union_of(stored_by_each_run: Iterable[list[JsonObject]]) -> list[DataSet]:
    """Join the data of several runs. A file that two of them were given counts once."""
    union: list[DataSet] = []
    for stored_data in stored_by_each_run:
        try:
            data_sets = _DATA_SETS.validate_python(stored_data)
        except ValidationError:
            raise BadSetting("the ledger's `command` line is damaged") from None
        of_earlier_runs = {_identity(data_set): data_set for data_set in union}
        for data_set in data_sets:
            if earlier := of_earlier_runs.get(_identity(data_set)):
                _add_forms(earlier, data_set)
            else:
                union.append(data_set)
    return union


def _identity(data_set: DataSet) -> object:
    return data_set.sha256, data_set.model, len(data_set.records)


def _add_forms(earlier: DataSet, later: DataSet) -> None:
    """Each run knows only the forms, such as token ids, of the records that it sent itself."""
    earlier.is_searched_for |= later.is_searched_for
    for record, same_record in zip(earlier.records, later.records, strict=True):
        record.forms += [form for form in same_record.forms if form not in record.forms]
        if not record.digests:
            record.digests = same_record.digests
            record.texts = same_record.texts
