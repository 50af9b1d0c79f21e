"""Read CSV and TSV. Quotes can be read in several ways, and a file must not leave that open."""

import csv
import io
import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import IO, Any, Literal

from admission.core.errors import BadSetting, Refusal, invalid
from admission.core.jsonbody import JsonObject

Quotes = Literal["standard", "spaced", "none"]
_DIALECTS: dict[Quotes, dict[str, Any]] = {
    "standard": {},
    "spaced": {"skipinitialspace": True},
    "none": {"quoting": csv.QUOTE_NONE},
}
_RIVALS: dict[Quotes, str] = {
    "spaced": "a quote after a space may open a quoted cell",
    "none": "a quote may be plain text",
}


class Table:
    """A file of CSV or TSV."""

    def __init__(self, name: str, data: IO[bytes], *, is_csv: bool) -> None:
        self._name = name
        self._data = data
        self._is_csv = is_csv
        # The cells of the first row, once that has been taken for the header.
        self.names: list[str] = []

    def rows(
        self, quotes: Quotes | None, *, has_header: bool
    ) -> Iterator[tuple[int, JsonObject | Refusal]]:
        """Give each row, with the number of the line on which it starts."""
        for number, cells in self._cells(quotes or self._only_reading()):
            if not has_header:
                yield number, {str(index): cell for index, cell in enumerate(cells)}
            elif self.names:
                yield number, _named(self.names, cells)
            else:
                self.names = self._column_names(cells)

    def _column_names(self, cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        for name in names:
            if name and names.count(name) > 1:
                raise BadSetting(f"{self._name} has two columns named {name!r}")
        return names

    def _only_reading(self) -> Quotes:
        """Find how the quotes must be read, or raise if two ways give different rows."""
        if not self._data.seekable():
            return "standard"
        rival: Quotes = "spaced" if self._is_csv else "none"
        by_standard = self._shape("standard")
        by_rival = self._shape(rival)
        if by_rival is None or by_rival == by_standard:
            return "standard"
        if rival == "none":
            is_ragged = len(set(by_rival.values())) > 1
            if is_ragged:
                return "standard"
            if by_standard is None:
                return rival
        differences = set(by_rival.items()) ^ set((by_standard or {}).items())
        line, _ = min(differences)
        raise BadSetting(
            f"{self._name} can be read in two ways from line {line}, since {_RIVALS[rival]}; "
            f"choose with --quotes standard or --quotes {rival}"
        )

    def _shape(self, quotes: Quotes) -> dict[int, int] | None:
        """Give the number of cells in the row that starts at each line, if it can be read so."""
        try:
            return {number: len(cells) for number, cells in self._cells(quotes)}
        except BadSetting:
            return None
        finally:
            self._data.seek(0)

    def _cells(self, quotes: Quotes) -> Iterator[tuple[int, list[str]]]:
        with closing(self._lines()) as lines:
            opening = _up_to_the_first_row(lines)
            delimiter = "\t"
            if self._is_csv:
                delimiter = _delimiter_in(opening[-1] if opening else "")
            all_lines = itertools.chain(opening, lines)
            reader = csv.reader(all_lines, delimiter=delimiter, strict=True, **_DIALECTS[quotes])
            first_line = 1
            try:
                for cells in reader:
                    if "".join(cells).strip():
                        yield first_line, cells
                    first_line = reader.line_num + 1
            except csv.Error as error:
                why = f"{error}; a cell that opens with a quote must close with one"
                raise BadSetting(
                    f"cannot read {self._name} from line {first_line}: {why}"
                ) from None

    def _lines(self) -> Generator[str, None, None]:
        text = io.TextIOWrapper(self._data, encoding="utf-8-sig", newline="")
        try:
            yield from iter(text.readline, "")
        finally:
            if not text.closed:
                text.detach()  # or it would close the file


def _up_to_the_first_row(lines: Iterator[str]) -> list[str]:
    """Take lines until one has a value. Excel's "sep=" line is taken for a blank one."""
    opening = []
    for line in lines:
        if line.startswith("sep="):
            line = "\n"
        opening.append(line)
        if line.strip(" \t\r\n,;"):
            break
    return opening


def _delimiter_in(first_row: str) -> str:
    """Pick the commonest. Spreadsheets write semicolons wherever the comma is the decimal mark."""
    outside_quotes = "".join(first_row.split('"')[::2])
    return max(",;\t", key=outside_quotes.count)


def _named(names: list[str], cells: list[str]) -> JsonObject | Refusal:
    if "".join(cells[len(names) :]).strip():
        return invalid(
            f"The row has {len(cells)} cells, and the first row names {len(names)} columns. "
            "The names must be in the first row, and a cell that holds the separator needs quotes."
        )
    # A spreadsheet may leave out a row's last cells if they are empty.
    pairs = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    return {name or f"column {number}": cell for number, (name, cell) in enumerate(pairs, 1)}
