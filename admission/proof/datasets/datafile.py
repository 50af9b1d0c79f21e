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
# One word or two, the first of which is no number.
_USUAL_COLUMN_NAME = re.compile(r"([^\W\d][\w.-]*( [\w.-]+)?)?")
_PARQUET_ROWS_AT_ONCE = 256
# The most that the csv module takes as a limit, with room for a line's end.
_LARGEST_LINE = 2**31 - 3


class Layout(NamedTuple):
    """What the flags say of a file's form."""

    has_header: bool = True
    quotes: Quotes | None = None
    # The keys that lead from each value of the file to its rows.
    rows: str | None = None
    # A flag names some column by its position, as {0} does.
    uses_positions: bool = False


class Folder:
    """Each file is a row, with its path as `id` and what it holds as `text`."""

    doubt_about_header = None

    def __init__(self, name: str, limit: int) -> None:
        self._root = Path(name)
        self._limit = limit
        self._files = files_of(self._root)
        # These two are for the progress bar.
        self.size = len(self._files)
        self.position = 0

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
    """List the files in a folder and below it, but for the hidden ones."""
    files = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden:
            files.append(path)
    return files


class DataFile:
    """A file of rows. `stored` gives its bytes as they are, and `data` gives them decompressed."""

    def __init__(
        self, name: str, stored: IO[bytes], data: IO[bytes], limit: int, layout: Layout
    ) -> None:
        self.name = name
        self._stored = stored
        self._data = data
        self._limit = limit
        self._layout = layout
        # A sentence, if the first row of a table was taken for a header and may be a record.
        self.doubt_about_header: str | None = None
        # This and `position` are for the progress bar.
        self.size: int | None = None
        if name != "-" and stored.seekable():
            self.size = Path(name).stat().st_size

    @property
    def position(self) -> int:
        if self.size and not self._stored.closed:
            return self._stored.tell()
        return 0

    def rows(self) -> Iterator[Row]:
        """Give each row. A fault in one row is given in its place, and a worse one raises."""
        steps = re.findall(r"[^.\[\]*]+", self._layout.rows or "")
        try:
            if steps:
                nested = (inner for _, row in self._outer_rows() for inner in _within(row, steps))
                yield from enumerate(nested, 1)
            else:
                yield from self._outer_rows()
        except UnicodeDecodeError:
            raise self._not_text() from None
        except (*CORRUPT, csv.Error) as error:
            raise BadSetting(f"cannot read {self.name}: {error}") from None

    def _outer_rows(self) -> Iterator[Row]:
        suffixes = [suffix for suffix in Path(self.name.lower()).suffixes if suffix not in OPENERS]
        match suffixes:
            case [*_, ".csv" | ".tsv" | ".tab"]:
                return self._table()
            case [*_, ".parquet"]:
                return self._parquet()
        return self._json()

    def _json(self) -> Iterator[Row]:
        """Read JSON Lines, or one JSON value. A line over the limit is never held whole."""
        is_first = True
        for number in itertools.count(1):
            line = self._data.readline(self._limit + len(b"\r\n"))
            if not line:
                return
            if number == 1 and line.startswith(_NOT_TEXT):
                raise self._not_text()
            text = line.removeprefix(_BYTE_ORDER_MARK).strip()
            if not text:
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
        if not isinstance(value, list):
            value = _requests_in(value) or [value]
        yield from _numbered(value)

    def _table(self) -> Iterator[Row]:
        csv.field_size_limit(int(self._limit))
        has_header = self._layout.has_header
        table = Table(self.name, self._data, is_csv=".csv" in Path(self.name).name.lower())
        for index, row in enumerate(table.rows(self._layout.quotes, has_header=has_header)):
            if index == 0 and has_header:
                self._check_header(table.names)
            yield row

    def _check_header(self, names: list[str]) -> None:
        """A record that is taken for the header would never be judged."""
        are_positions = names == [str(index) for index in range(len(names))]
        if self._layout.uses_positions and not are_positions:
            raise BadSetting(
                f"a column is named by its number, but the first row of {self.name} would be "
                "taken for a header; give --no-header, or name the column as the header does"
            )
        if not all(_USUAL_COLUMN_NAME.fullmatch(name) for name in names):
            self.doubt_about_header = (
                f"The first row of {self.name} was taken for the names of its columns. "
                "If it is a record, give --no-header."
            )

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
    """Open a file, a folder or standard input. `limit` is the most bytes in one row."""
    if Path(name).is_dir():
        yield Folder(name, limit)
        return
    with ExitStack() as stack:
        try:
            stored = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        except OSError as error:
            raise BadSetting(f"cannot read {name}: {error.strerror}") from None
        data = stored
        if opener := OPENERS.get(Path(name).suffix.lower()):
            data = stack.enter_context(opener(stored))
        if layout.rows:
            limit = _LARGEST_LINE  # one line may then hold every row
        yield DataFile(name, stored, data, limit, layout)


def _opens_a_document(line: bytes) -> bool:
    """Whether a line begins a JSON object that goes on over several lines."""
    return line.startswith(b"{") and line.endswith((b"{", b"[", b","))


def _within(row: JsonObject | Refusal, steps: list[str]) -> Iterator[JsonObject | Refusal]:
    """Give the rows that are nested in a row. Each also has the fields of those that hold it."""
    if isinstance(row, Refusal) or not steps:
        yield row
        return
    key, *further_steps = steps
    inner_rows = row.get(key)
    if isinstance(inner_rows, dict):
        inner_rows = [inner_rows]
    if not isinstance(inner_rows, list):
        yield invalid(f"The row has no list at `{key}`, which --rows names.")
        return
    inherited = {name: value for name, value in row.items() if name not in (key, "id")}
    for _, inner in _numbered(inner_rows):
        if isinstance(inner, dict):
            inner = inherited | inner
        yield from _within(inner, further_steps)


def _line(number: int, text: bytes) -> Iterator[Row]:
    try:
        row = parse_object(text)
    except Refusal as refusal:
        yield number, refusal.detached()
        return
    if requests := _requests_in(row):
        yield from _numbered(requests)
    else:
        yield number, row


def _requests_in(value: JsonObject) -> list[Any] | None:
    """Give the requests of one of Anthropic's batches, which is one object with a list."""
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
