"""Read a data set as people have it: JSON Lines, a JSON array, CSV, TSV or Parquet."""

import csv
import io
import itertools
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from admission.core.errors import BadSetting, Code, Refusal, invalid
from admission.core.jsonbody import JsonObject, parse_object
from admission.wire.compression import CORRUPT, OPENERS

# A row's number, which in a text file of lines is its line, and the row or what is wrong with it.
Row = tuple[int, JsonObject | Refusal]

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# How UTF-16, gzip, zstd, Parquet and a zipped spreadsheet begin.
_NOT_TEXT = (b"\xff\xfe", b"\xfe\xff", b"{\0", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PAR1", b"PK\3\4")
_PARQUET_ROWS_AT_ONCE = 256


class DataFile:
    def __init__(self, name: str, stored: IO[bytes], data: IO[bytes], limit: int) -> None:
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
            yield from read()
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
            if is_first and (text.startswith(b"[") or text == b"{"):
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
        text = io.TextIOWrapper(self._data, encoding="utf-8-sig", newline="")
        opening = []
        for line in text:
            opening.append(line)
            if line.strip(" \t\r\n,;") and not line.startswith("sep="):
                break
        header = opening[-1] if opening else ""
        opening = ["\n" if line.startswith("sep=") else line for line in opening]
        # Spreadsheets write semicolons wherever the comma is the decimal mark.
        delimiter = max(",;\t", key=header.count) if ".csv" in self.name.lower() else "\t"
        cells = csv.reader(itertools.chain(opening, text), delimiter=delimiter, strict=True)
        names: list[str] = []
        ended = 0
        try:
            for row in cells:
                number, ended = ended + 1, cells.line_num
                if not "".join(row).strip():
                    continue
                if names:
                    yield number, _named(names, row)
                else:
                    names = self._header(row)
        except csv.Error as error:
            why = f"{error}; a cell that opens with a quote must close with one"
            raise BadSetting(f"cannot read {self.name} from line {ended + 1}: {why}") from None

    def _header(self, row: list[str]) -> list[str]:
        names = [name.strip() for name in row]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise BadSetting(f"{self.name} has two columns named {twice[0]!r}")
        return names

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
def open_data(name: str, limit: int) -> Iterator[DataFile]:
    """`limit` is the most bytes that one row may have."""
    with ExitStack() as stack:
        try:
            stored = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        except OSError as error:
            raise BadSetting(f"cannot read {name}: {error.strerror}") from None
        opener = OPENERS.get(Path(name).suffix.lower())
        yield DataFile(
            name, stored, stack.enter_context(opener(stored)) if opener else stored, limit
        )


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


def _named(names: list[str], cells: list[str]) -> JsonObject | Refusal:
    if "".join(cells[len(names) :]).strip():
        return invalid(
            f"The row has {len(cells)} cells, and the first row names {len(names)} columns. "
            "The names must be in the first row, and a cell that holds the separator needs quotes."
        )
    # A spreadsheet may leave out a row's last cells if they are empty.
    named = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    return {name or f"column {at}": cell for at, (name, cell) in enumerate(named, 1)}


def _as_json(value: Any) -> Any:
    """Parquet gives every row every column's keys, as nulls, and has types that JSON lacks."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
