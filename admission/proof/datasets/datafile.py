"""Read a data set as people have it: JSON Lines, a JSON array, CSV, TSV, Parquet or a folder."""

import csv
import itertools
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from admission.apis.compression import CORRUPT, OPENERS
from admission.core.errors import BadSetting, Code, Refusal, invalid
from admission.core.jsonbody import JsonObject, parse_object
from admission.proof.datasets.tables import Quotes, Table

# A row's number, which in a text file of lines is its line, and the row or what is wrong with it.
Row = tuple[int, JsonObject | Refusal]

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# How UTF-16, gzip, zstd, Parquet and a zipped spreadsheet begin.
_NOT_TEXT = (b"\xff\xfe", b"\xfe\xff", b"{\0", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PAR1", b"PK\3\4")
_PARQUET_ROWS_AT_ONCE = 256


class Layout(NamedTuple):
    has_header: bool = True
    quotes: Quotes | None = None
    # The keys that lead from each value of the file to its rows.
    rows: str | None = None


class Folder:
    """Each file is a row, with its path as `id` and what it holds as `text`."""

    def __init__(self, name: str, limit: int) -> None:
        self._root, self._limit = Path(name), limit
        self._files = files_of(self._root)
        self.size, self.position = len(self._files), 0

    def rows(self) -> Iterator[Row]:
        for path in self._files:
            self.position += 1
            name = path.relative_to(self._root).as_posix()
            try:
                if path.stat().st_size > self._limit:
                    raise BadSetting(f"{path} is over {self._limit} bytes (--max-body-bytes)")
                yield self.position, {"id": name, "text": path.read_text(encoding="utf-8-sig")}
            except UnicodeDecodeError:
                yield self.position, invalid(f"{name} is not UTF-8 text.")


def files_of(folder: Path) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [
        one for one in found if not any(part[0] == "." for part in one.relative_to(folder).parts)
    ]


class DataFile:
    def __init__(
        self, name: str, stored: IO[bytes], data: IO[bytes], limit: int, layout: Layout
    ) -> None:
        self._layout = layout
        self.name = name
        self._stored = stored
        self._data = data
        self._limit = limit
        self.size = Path(name).stat().st_size if name != "-" and stored.seekable() else None

    @property
    def position(self) -> int:
        return self._stored.tell() if self.size and not self._stored.closed else 0

    def rows(self) -> Iterator[Row]:
        suffixes = [one for one in Path(self.name.lower()).suffixes if one not in OPENERS]
        readers = dict.fromkeys((".csv", ".tsv", ".tab"), self._table) | {".parquet": self._parquet}
        read = readers.get("".join(suffixes[-1:]), self._json)
        try:
            steps = re.findall(r"[^.\[\]*]+", self._layout.rows or "")
            nested = (one for _, row in read() for one in _within(row, steps))
            yield from enumerate(nested, 1) if steps else read()
        except UnicodeDecodeError:
            raise self._not_text() from None
        except (*CORRUPT, csv.Error) as error:
            raise BadSetting(f"cannot read {self.name}: {error}") from None

    def _json(self) -> Iterator[Row]:
        """A line over the limit is never held whole, unless the file is one JSON value."""
        is_first = True
        for number in itertools.count(1):
            if not (line := self._data.readline(self._limit + len(b"\r\n"))):
                return
            if number == 1 and line.startswith(_NOT_TEXT):
                raise self._not_text()
            if not (text := line.removeprefix(_BYTE_ORDER_MARK).strip()):
                continue
            if is_first and (text.startswith(b"[") or _opens_a_document(text)):
                yield from self._document(line + self._data.read())
            elif len(line.rstrip(b"\r\n")) > self._limit:
                while line and not line.endswith(b"\n"):
                    line = self._data.readline(self._limit)
                message = f"The line is over {self._limit} bytes (--max-body-bytes)."
                yield number, Refusal(Code.BODY_TOO_LARGE, message)
            else:
                yield from _line(number, text)
            is_first = False

    def _document(self, raw: bytes) -> Iterator[Row]:
        try:
            value = json.loads(raw)
        except UnicodeDecodeError:
            raise self._not_text() from None
        except (ValueError, RecursionError) as error:
            raise BadSetting(
                f"{self.name} is neither one JSON array nor one JSON object on each line: {error}"
            ) from None
        yield from _numbered(value if isinstance(value, list) else _requests_in(value) or [value])

    def _table(self) -> Iterator[Row]:
        csv.field_size_limit(int(self._limit))
        table = Table(self.name, self._data, is_csv=".csv" in Path(self.name).name.lower())
        return table.rows(self._layout.quotes, has_header=self._layout.has_header)

    def _parquet(self) -> Iterator[Row]:
        try:
            from pyarrow import ArrowException, parquet
        except ImportError:
            raise BadSetting(
                f"{self.name} is Parquet; run `pip install pyarrow` to read it"
            ) from None
        try:
            batches = parquet.ParquetFile(self._data).iter_batches(_PARQUET_ROWS_AT_ONCE)
            yield from _numbered(_as_json(row) for batch in batches for row in batch.to_pylist())
        except ArrowException as error:
            raise BadSetting(f"cannot read {self.name}: {error}") from None

    def _not_text(self) -> BadSetting:
        return BadSetting(
            f"{self.name} is not UTF-8 text; save it as UTF-8, or, if it is compressed or Parquet, "
            f"give it a name that ends in {', '.join(OPENERS)} or .parquet"
        )


@contextmanager
def open_data(name: str, limit: int, layout: Layout) -> Iterator[DataFile | Folder]:
    """`limit` is the most bytes that one row may have."""
    if Path(name).is_dir():
        yield Folder(name, limit)
        return
    with ExitStack() as stack:
        try:
            stored = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        except OSError as error:
            raise BadSetting(f"cannot read {name}: {error.strerror}") from None
        opener = OPENERS.get(Path(name).suffix.lower())
        yield DataFile(
            name,
            stored,
            stack.enter_context(opener(stored)) if opener else stored,
            2**31 - 3 if layout.rows else limit,
            layout,
        )


def _opens_a_document(line: bytes) -> bool:
    return line.startswith(b"{") and line.endswith((b"{", b"[", b","))


def _within(row: JsonObject | Refusal, steps: list[str]) -> Iterator[JsonObject | Refusal]:
    """The rows nested in a value. Each also has the fields of those that hold it."""
    if isinstance(row, Refusal) or not steps:
        yield row
    elif not isinstance(inner := row.get(steps[0]), list | dict):
        yield invalid(f"The row has no list at `{steps[0]}`, which --rows names.")
    else:
        outer = {key: value for key, value in row.items() if key not in (steps[0], "id")}
        for _, one in _numbered(inner if isinstance(inner, list) else [inner]):
            yield from _within(outer | one if isinstance(one, dict) else one, steps[1:])


def _line(number: int, text: bytes) -> Iterator[Row]:
    try:
        row = parse_object(text)
    except Refusal as refusal:
        yield number, refusal.detached()
    else:
        yield from _numbered(requests) if (requests := _requests_in(row)) else [(number, row)]


def _requests_in(value: JsonObject) -> list[Any] | None:
    """Anthropic's batches are one object, with all the requests in a list."""
    listed = value.get("requests")
    return listed if len(value) == 1 and isinstance(listed, list) else None


def _numbered(values: Any) -> Iterator[Row]:
    for number, value in enumerate(values, 1):
        yield number, value if isinstance(value, dict) else invalid("The row is not a JSON object.")


def _as_json(value: Any) -> Any:
    """Parquet gives every row every column's keys, as nulls, and has types that JSON lacks."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
