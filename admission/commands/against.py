"""Read the files of --against as the records that a run was to send."""

import hashlib
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from admission.apis import fingerprint
from admission.backends.probe import Site
from admission.commands.checkoutput import IgnoredFields
from admission.commands.promptforms import PromptForms
from admission.core.errors import BadSetting, Refusal
from admission.core.jsonbody import JsonObject, encode
from admission.proof.datasets import samples
from admission.proof.datasets.datafile import Row, files_of, open_data
from admission.proof.datasets.finder import RecordSearch
from admission.proof.datasets.records import Reading, is_surely_a_request
from admission.proof.ledger.ledger import Ledger, model_name
from admission.proof.verdict.expected import DataSet, Record, TextOfRecord

_NO_TOKENIZER = (
    "Some prompts were sent as token ids, which cannot be matched with text unless --tokenizer "
    "or --upstream is given."
)
_MOST_WARNINGS = 5


class DataReader:
    """Reads data sets, and harnesses' logs, for comparing with one ledger."""

    def __init__(self, site: Site, reading: Reading, ledger: Ledger) -> None:
        self._reading = reading
        self._ledger = ledger
        self._most_bytes = site.settings.max_body_bytes
        self._forms = PromptForms(site, ledger)
        self._ignored = IgnoredFields()
        self.warnings: list[str] = []

    async def read(self, names: Sequence[str]) -> list[DataSet]:
        """Read some files or folders. It raises if they hold no record."""
        if self._reading.fields and self._ledger.requests and not self._ledger.was_searched:
            raise BadSetting("--field: prompts are searched as they pass, so give it to `run` too")
        paths = [path for name in names for path in self._paths_in(name)]
        data_sets = [await self._data_set(path) for path in paths]
        if not any(data_set.records for data_set in data_sets):
            raise BadSetting(f"{' and '.join(names)} holds no record")
        _tell_labels_apart(data_sets)
        self.warnings += self._ignored.warnings()
        if self._forms.lacked_a_tokenizer:
            self.warnings.append(_NO_TOKENIZER)
        return data_sets

    def _paths_in(self, name: str) -> list[str]:
        """Give the files that a name stands for. A folder may be lm-eval's output."""
        logs = samples.files_in(Path(name)) if Path(name).is_dir() else []
        if not logs:
            return [name]
        began = 0.0
        with suppress(ValueError):
            began = datetime.fromisoformat(self._ledger.first_time).timestamp()
        from_this_run = [log for log in logs if log.stat().st_mtime >= began]
        if from_this_run:
            return list(map(str, from_this_run))
        self.warnings.append(f"The samples in {name} are older than the run.")
        newest_of_each_task = {samples.task_of(log): log for log in sorted(logs, key=_file_name)}
        return list(map(str, newest_of_each_task.values()))

    async def _data_set(self, name: str) -> DataSet:
        is_searched_for = await self._is_searched_for(name)
        if is_searched_for:
            records = [self._searched_record(name, *row) for row in self._rows(name)]
        else:
            records = await self._records_with_prompts(name)
        results = samples.results_for(Path(name))
        model = model_name(results.model) if results.model else None
        label = samples.task_of(Path(name))
        return DataSet(
            name, digest_of(name), label, is_searched_for, records, model, results.full_size
        )

    async def _is_searched_for(self, name: str) -> bool:
        """Plain rows are, unless the run has sent some of them just as they are."""
        if self._reading.fields:
            return True
        if self._ledger.requests and not self._ledger.was_searched:
            return False
        if not has_plain_rows(name, self._reading, self._most_bytes):
            return False
        for number, row in self._rows(name):
            record = self._reading.record(number, row)
            if record.body and record.fault is None:
                form = await self._forms.of(record.body, record.text_fields)
                if any(map(self._ledger.has_prompt, form)):
                    return False
        return True

    def _searched_record(self, name: str, number: int, row: JsonObject | Refusal) -> Record:
        record_id = self._id_of(row, number)
        try:
            found = self._reading.searchable(row)
        except Refusal as fault:
            self._warn_of(name, number, fault)
            return Record(record_id)
        texts = [TextOfRecord(text.field, len(text.content), text.is_named) for text in found.texts]
        return Record(record_id, digests=list(found.digests), texts=texts)

    async def _records_with_prompts(self, name: str) -> list[Record]:
        records = []
        samples_seen = set()
        for number, row in self._rows(name):
            if isinstance(row, dict) and not self._reading.makes_text and samples.is_sample(row):
                # A task with several filters has a line for each.
                sample = fingerprint.of_bytes(encode([row["doc_id"], row["arguments"]]))
                if sample not in samples_seen:
                    samples_seen.add(sample)
                    records.append(await self._sample_record(row))
                continue
            request = self._reading.record(number, row)
            self._ignored.add(request)
            record = Record(self._id_of(row, number))
            if request.fault:
                self._warn_of(name, number, request.fault)
            elif form := await self._forms.of(request.body or {}, request.text_fields):
                record.forms.append(form)
            records.append(record)
        return records

    async def _sample_record(self, sample: JsonObject) -> Record:
        form = []
        for request in samples.requests_of(sample):
            form += await self._forms.of(request.body, tuple(request.body), request.context)
        return Record(self._id_of(sample["doc"], sample["doc_id"]), [form] if form else [])

    def _id_of(self, row: object, number: Any) -> Any:
        own_id = self._reading.id_of(row) if isinstance(row, dict) else None
        return number if own_id is None else own_id

    def _rows(self, name: str) -> Iterator[Row]:
        with open_data(name, self._most_bytes, self._reading.layout) as data:
            yield from data.rows()
            if data.doubt_about_header and data.doubt_about_header not in self.warnings:
                self.warnings.append(data.doubt_about_header)

    def _warn_of(self, name: str, number: int, fault: Refusal) -> None:
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(f"Line {number} of {name} cannot be read: {fault.message}")


def rows_of(name: str, reading: Reading, most_bytes: int) -> Generator[Row, None, None]:
    """Give the rows of a data set, each of at most so many bytes."""
    with open_data(name, most_bytes, reading.layout) as data:
        yield from data.rows()


def has_plain_rows(name: str, reading: Reading, most_bytes: int) -> bool:
    """Whether nothing says what prompts a data set makes, so that its fields must be found out."""
    path = Path(name)
    can_be_read_twice = path.is_file() or path.is_dir()
    if reading.makes_text or not can_be_read_twice:
        return False
    if path.is_dir() and samples.files_in(path):
        return False
    with closing(rows_of(name, reading, most_bytes)) as rows:
        _, first_row = next(rows, (0, None))
    if not isinstance(first_row, dict):
        return False
    return not samples.is_sample(first_row) and not is_surely_a_request(first_row)


def record_search_for(
    names: Sequence[str], reading: Reading, most_bytes: int
) -> RecordSearch | None:
    """Index the records that are to be looked for in prompts, if any are."""
    records = []
    for name in names:
        if not reading.fields and not has_plain_rows(name, reading, most_bytes):
            continue
        for number, row in rows_of(name, reading, most_bytes):
            try:
                records.append(reading.searchable(row))
            except Refusal as fault:
                # It could never be proved, so the run need not start.
                raise BadSetting(f"{name}, line {number}: {fault.message}") from None
    return RecordSearch(records) if records or reading.fields else None


def digest_of(name: str) -> str:
    """Give a file's SHA-256. A folder's is that of its files' own, in the order of their names."""
    path = Path(name)
    if path.is_dir():
        digests = "".join(digest_of(str(file)) for file in files_of(path))
        return hashlib.sha256(digests.encode()).hexdigest()
    if not path.is_file():
        return "unknown"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_name(path: Path) -> str:
    return path.name


def _tell_labels_apart(data_sets: list[DataSet]) -> None:
    """A sweep has several files for one task, so each of those is known by its path."""
    uses = Counter(data_set.label for data_set in data_sets)
    for data_set in data_sets:
        if uses[data_set.label] > 1:
            data_set.label = data_set.name.removesuffix(".jsonl")
