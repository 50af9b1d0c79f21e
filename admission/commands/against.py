"""Find the records of a data set, or of a harness's log, that a run never had answered whole."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from admission.apis import fingerprint
from admission.backends.probe import Site
from admission.backends.tokens import Tokens
from admission.commands.checkoutput import IgnoredFields
from admission.core.errors import BadSetting, Refusal
from admission.core.jsonbody import JsonObject, encode
from admission.proof.datasets import finder, samples
from admission.proof.datasets.datafile import Row, files_of, open_data
from admission.proof.datasets.records import Reading
from admission.proof.ledger.comparison import Claims, Comparison
from admission.proof.ledger.outcomes import Outcomes, key_of

_NO_TOKENIZER = (
    "Some prompts were sent as token ids, which cannot be matched with text unless --tokenizer "
    "or --upstream is given."
)


async def compare(site: Site, names: Sequence[str], reading: Reading, run: Outcomes) -> Comparison:
    if reading.fields and run.requests and not run.searched:
        raise BadSetting("--field: prompts are searched as they pass, so give it to `run` as well")
    found = Comparison("records" if reading.fields else "prompts")
    comparer = _Comparer(site, reading, run, found)
    sources = [one for name in names for one in _sources(name, run, found)]
    for name, label in sources:
        for row in rows_of(name, reading, site.settings.max_body_bytes):
            await comparer.add(name, label if len(sources) > 1 else "", *row)
        found.digests[name] = digest_of(name)
    if not found.records:
        raise BadSetting(f"{' and '.join(names)} holds no record")
    comparer.finish()
    return found


def rows_of(name: str, reading: Reading, limit: int) -> Iterator[Row]:
    with open_data(name, limit, reading.layout) as data:
        yield from data.rows()


def finder_for(names: Sequence[str], reading: Reading, limit: int) -> finder.RecordSearch:
    """A row that cannot be read stops it, since the run could never be proved."""
    records = []
    for name in names:
        for number, row in rows_of(name, reading, limit):
            try:
                records.append(finder.texts_of(reading.field_values(row)))
            except Refusal as fault:
                raise BadSetting(f"{name}, line {number}: {fault.message}") from None
    return finder.RecordSearch(records)


class _Comparer:
    def __init__(self, site: Site, reading: Reading, run: Outcomes, found: Comparison) -> None:
        self._reading, self._run, self._found = reading, run, found
        self._claims, self._ignored = Claims(run, found), IgnoredFields()
        # A server is asked only if one was named.
        is_named = site.settings.vllm or site.settings.source_of("upstream") != "default"
        self._tokens = Tokens(site) if site.tokenizer or is_named or site.may_run else None
        self._versions = sorted({one.version for one in run.runs.values()}, reverse=True) or [2]
        self._specials = [False, True]
        self._samples: set[tuple[str, str]] = set()

    async def add(self, source: str, label: str, number: int, row: JsonObject | Refusal) -> None:
        def named(own: Any) -> Any:
            return f"{label}:{own}" if label else own

        if not (self._reading.makes_text or isinstance(row, Refusal)) and samples.is_sample(row):
            await self._add_sample(source, row, named)
            return
        record = self._reading.record(number, row)
        name = named(number if record.id is None else record.id)
        self._ignored.add(record)
        if record.fault:
            if not any(one.outcome == "unreadable" for one in self._found.failures[-1:]):
                said = f"Line {number} of {source} makes no request: {record.fault.message}"
                self._found.warnings += [said][: 5 - len(self._found.warnings)]
            self._claims.claim(name, [], "unreadable")
        elif self._reading.fields:
            texts = finder.texts_of(self._reading.field_values(row))
            absent = "unsent" if finder.is_telling(texts) else "too_short"
            self._claims.claim(name, [finder.digest_of(texts)], absent)
        else:
            self._claims.claim(name, await self._keys(record.body or {}, record.content), "absent")

    def finish(self) -> None:
        self._claims.finish()
        self._found.warnings += self._ignored.warnings()
        is_blind = self._run.has_token_ids and not (self._tokens or self._reading.fields)
        self._found.warnings += [_NO_TOKENIZER] if is_blind and self._found.failures else []

    async def _add_sample(self, source: str, row: JsonObject, named: Any) -> None:
        # A task with several filters has a line for each.
        said = fingerprint.of_bytes(encode([row["doc_id"], row["arguments"]]))
        if (sample := (source, said)) not in self._samples:
            self._samples.add(sample)
            own = self._reading.id_of(row["doc"]) if isinstance(row.get("doc"), dict) else None
            asked = samples.requests_of(row)
            keys = [
                key for one in asked for key in await self._keys(one.body, one.body, one.context)
            ]
            self._claims.claim(named(row["doc_id"] if own is None else own), keys, "absent")

    async def _keys(self, body: JsonObject, fields: Any, context: str | None = None) -> list[int]:
        """Of the forms that the request may have been sent in, the first that was."""
        for version in self._versions:
            keys = list(map(key_of, fingerprint.fingerprints(body, fields, version)))
            if keys and all(key in self._run.prompts for key in keys):
                return keys
        text = fingerprint.plain_text(body, fields)
        if text is not None and self._tokens and self._run.has_token_ids:
            for special in self._specials:
                for ids in await self._as_ids(self._tokens, text, context, special):
                    if (key := key_of(fingerprint.of_ids(ids))) in self._run.prompts:
                        self._specials = [special, not special]
                        return [key]
        return keys

    async def _as_ids(
        self, tokens: Tokens, text: str, context: str | None, special: bool
    ) -> list[list[int]]:
        try:
            whole = await tokens.encode(text, special)
            if not context or key_of(fingerprint.of_ids(whole)) in self._run.prompts:
                return [whole]
            # lm-eval keeps the tokens that the context has alone.
            head = await tokens.encode(context.rstrip(), special)
        except Refusal as refusal:
            if refusal.blames_client:
                return []
            why = f"cannot tokenize the records: {refusal.message}; pass --tokenizer"
            raise BadSetting(why) from None
        return [head + whole[len(head) :]]


def _sources(name: str, run: Outcomes, found: Comparison) -> list[tuple[str, str]]:
    """Each file to read, and a label for its records. A folder may be lm-eval's output."""
    if not (logs := samples.files_in(Path(name)) if Path(name).is_dir() else {}):
        return [(name, samples.task_of(Path(name)))]
    began = 0.0
    with suppress(ValueError):
        began = datetime.fromisoformat(run.first_time).timestamp()
    if not (new := {task: path for task, path in logs.items() if path.stat().st_mtime >= began}):
        found.warnings.append(f"The samples in {name} are older than the run.")
    return [(str(path), task) for task, path in (new or logs).items()]


def digest_of(name: str) -> str:
    """For a folder, it is the SHA-256 of its files' own, in the order of their names."""
    if (path := Path(name)).is_dir():
        each = "".join(digest_of(str(one)) for one in files_of(path))
        return hashlib.sha256(each.encode()).hexdigest()
    if not path.is_file():
        return "unknown"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
