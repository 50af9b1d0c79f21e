"""Find the records of a data set, or of a harness's log, that a run never had answered whole."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from admission.apis import fingerprint
from admission.backends.probe import Site
from admission.backends.tokens import Tokens
from admission.commands.checkoutput import IgnoredFields
from admission.core.errors import BadSetting, Refusal
from admission.core.jsonbody import JsonObject, encode
from admission.proof.datasets import finder, samples
from admission.proof.datasets.datafile import Row, files_of, open_data
from admission.proof.datasets.finder import RecordSearch
from admission.proof.datasets.questions import other_forms_of
from admission.proof.datasets.records import Reading
from admission.proof.ledger.comparison import Claims, Comparison
from admission.proof.ledger.format import VERSION
from admission.proof.ledger.outcomes import Outcomes, key_of

_NO_TOKENIZER = (
    "Some prompts were sent as token ids, which cannot be matched with text unless --tokenizer "
    "or --upstream is given."
)
_MOST_WARNINGS = 5


async def compare(site: Site, names: Sequence[str], reading: Reading, run: Outcomes) -> Comparison:
    """Compare a run with the files, or the folders, that it was to have sent."""
    if reading.fields and run.requests and not run.searched:
        raise BadSetting("--field: prompts are searched as they pass, so give it to `run` as well")
    comparison = Comparison("records" if reading.fields else "prompts")
    sources = []
    for name in names:
        sources_of_name, warnings = _sources_in(name, run)
        sources += sources_of_name
        comparison.warnings += warnings
    if len(sources) == 1:
        sources = [sources[0]._replace(label="")]  # its records need no label to tell them apart

    comparer = _Comparer(site, reading, run, comparison)
    for source in sources:
        for number, row in rows_of(source.name, reading, site.settings.max_body_bytes):
            await comparer.add(source, number, row)
        comparison.digests[source.name] = digest_of(source.name)
    if not comparison.records:
        raise BadSetting(f"{' and '.join(names)} holds no record")
    comparer.finish()
    return comparison


def rows_of(name: str, reading: Reading, most_bytes: int) -> Iterator[Row]:
    """Give the rows of a data set, each of at most so many bytes."""
    with open_data(name, most_bytes, reading.layout) as data:
        yield from data.rows()


def record_search_for(names: Sequence[str], reading: Reading, most_bytes: int) -> RecordSearch:
    """Index the records for --field. A row that cannot be read raises: it could never be proved."""
    records = []
    for name in names:
        for number, row in rows_of(name, reading, most_bytes):
            try:
                records.append(finder.texts_of(reading.field_values(row)))
            except Refusal as fault:
                raise BadSetting(f"{name}, line {number}: {fault.message}") from None
    return RecordSearch(records)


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


class _Source(NamedTuple):
    """A file to read, and the label that goes before the ids of its records."""

    name: str
    label: str

    def labelled(self, record_id: Any) -> Any:
        return f"{self.label}:{record_id}" if self.label else record_id


def _sources_in(name: str, run: Outcomes) -> tuple[list[_Source], list[str]]:
    """Give the files that a name stands for, and any warning. A folder may be lm-eval's output."""
    path = Path(name)
    logs = samples.files_in(path) if path.is_dir() else {}
    if not logs:
        return [_Source(name, samples.task_of(path))], []
    began = 0.0
    with suppress(ValueError):
        began = datetime.fromisoformat(run.first_time).timestamp()
    sources = [_Source(str(log), task) for task, log in logs.items()]
    from_this_run = [source for source in sources if Path(source.name).stat().st_mtime >= began]
    if from_this_run:
        return from_this_run, []
    return sources, [f"The samples in {name} are older than the run."]


def _forms_of(body: JsonObject) -> Iterator[JsonObject]:
    """Give a request, and then a decision with its state as a client may have written it."""
    yield body
    if "questions" in body:
        field = "state" if "state" in body else "input"
        for state in other_forms_of(body.get(field)):
            yield body | {field: state}


class _Comparer:
    """Works out the keys under which each record would stand in the ledger, and claims them."""

    def __init__(self, site: Site, reading: Reading, run: Outcomes, comparison: Comparison) -> None:
        self._reading = reading
        self._run = run
        self._comparison = comparison
        self._claims = Claims(run, comparison)
        self._ignored = IgnoredFields()
        # A server is asked only if one was named.
        server_is_named = site.settings.vllm or site.settings.source_of("upstream") != "default"
        can_tokenize = site.tokenizer or server_is_named or site.may_run
        self._tokens = Tokens(site) if can_tokenize else None
        versions = {process.version for process in run.runs.values()}
        self._versions = sorted(versions or {VERSION}, reverse=True)
        # Whether the last prompt that was found had special tokens. The next is tried so first.
        self._had_special_tokens = False
        self._samples_seen: set[tuple[str, str]] = set()

    async def add(self, source: _Source, number: int, row: JsonObject | Refusal) -> None:
        """Look for one row in the run."""
        if isinstance(row, dict) and not self._reading.makes_text and samples.is_sample(row):
            await self._add_sample(source, row)
            return
        record = self._reading.record(number, row)
        name = source.labelled(number if record.id is None else record.id)
        self._ignored.add(record)
        if record.fault:
            self._warn_of(
                f"Line {number} of {source.name} makes no request: {record.fault.message}"
            )
            self._claims.claim(name, [], "unreadable")
        elif self._reading.fields:
            texts = finder.texts_of(self._reading.field_values(row))
            if_absent = "unsent" if finder.is_telling(texts) else "too_short"
            self._claims.claim(name, [finder.digest_of(texts)], if_absent)
        else:
            keys = await self._keys(record.body or {}, record.text_fields)
            self._claims.claim(name, keys, "absent")

    def finish(self) -> None:
        self._claims.finish()
        self._comparison.warnings += self._ignored.warnings()
        cannot_match_ids = self._run.has_token_ids and not (self._tokens or self._reading.fields)
        if cannot_match_ids and self._comparison.failures:
            self._comparison.warnings.append(_NO_TOKENIZER)

    def _warn_of(self, unreadable_row: str) -> None:
        """Warn of the first in each series of unreadable rows, and of only a few series."""
        failures = self._comparison.failures
        follows_another = bool(failures) and failures[-1].outcome == "unreadable"
        if not follows_another and len(self._comparison.warnings) < _MOST_WARNINGS:
            self._comparison.warnings.append(unreadable_row)

    async def _add_sample(self, source: _Source, row: JsonObject) -> None:
        # A task with several filters has a line for each.
        sample = source.name, fingerprint.of_bytes(encode([row["doc_id"], row["arguments"]]))
        if sample in self._samples_seen:
            return
        self._samples_seen.add(sample)
        record_id = self._reading.id_of(row["doc"]) if isinstance(row["doc"], dict) else None
        if record_id is None:
            record_id = row["doc_id"]
        keys = []
        for request in samples.requests_of(row):
            keys += await self._keys(request.body, tuple(request.body), request.context)
        self._claims.claim(source.labelled(record_id), keys, "absent")

    async def _keys(
        self, body: JsonObject, text_fields: Sequence[str], context: str | None = None
    ) -> list[int]:
        """Give the keys of a request's prompts, in the first of its forms that the run has."""
        for form in _forms_of(body):
            for version in self._versions:
                fingerprints = fingerprint.fingerprints(form, text_fields, version)
                keys = list(map(key_of, fingerprints))
                if keys and all(key in self._run.prompts for key in keys):
                    return keys
        text = fingerprint.plain_text(body, text_fields)
        if text is None or self._tokens is None or not self._run.has_token_ids:
            return keys
        for special in self._had_special_tokens, not self._had_special_tokens:
            key = await self._key_as_ids(self._tokens, text, context, special)
            if key is not None and key in self._run.prompts:
                self._had_special_tokens = special
                return [key]
        return keys

    async def _key_as_ids(
        self, tokens: Tokens, text: str, context: str | None, add_special_tokens: bool
    ) -> int | None:
        """Give the key of a text that was sent as token ids, or None if it has no tokens."""
        try:
            ids = await tokens.encode(text, add_special_tokens)
            if context and key_of(fingerprint.of_ids(ids)) not in self._run.prompts:
                # lm-eval keeps the tokens that the context has alone.
                head = await tokens.encode(context.rstrip(), add_special_tokens)
                ids = head + ids[len(head) :]
        except Refusal as refusal:
            if refusal.blames_client:
                return None
            why = f"cannot tokenize the records: {refusal.message}; pass --tokenizer"
            raise BadSetting(why) from None
        return key_of(fingerprint.of_ids(ids))
