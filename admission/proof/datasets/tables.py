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
    def __init__(self, name: str, data: IO[bytes], *, is_csv: bool) -> None:
        self._name = name
        self._data = data
        self._is_csv = is_csv

    def rows(
        self, quotes: Quotes | None, *, has_header: bool
    ) -> Iterator[tuple[int, JsonObject | Refusal]]:
        names: list[str] = []
        for number, cells in self._cells(quotes or self._only_reading()):
            if not has_header:
                yield number, {str(at): cell for at, cell in enumerate(cells)}
            elif names:
                yield number, _named(names, cells)
            else:
                names = [name.strip() for name in cells]
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise BadSetting(f"{self._name} has two columns named {twice[0]!r}")

    def _only_reading(self) -> Quotes:
        rival: Quotes = "spaced" if self._is_csv else "none"
        if not self._data.seekable():
            return "standard"
        ours, theirs = self._shape("standard"), self._shape(rival)
        if theirs is None or ours == theirs or (rival == "none" and len(set(theirs.values())) > 1):
            return "standard"
        if rival == "none" and ours is None:
            return rival
        line = min((set(ours.items()) ^ set(theirs.items())) if ours else theirs.items())[0]
        raise BadSetting(
            f"{self._name} can be read in two ways from line {line}, since {_RIVALS[rival]}; "
            f"choose with --quotes standard or --quotes {rival}"
        )

    def _shape(self, quotes: Quotes) -> dict[int, int] | None:
        """The number of cells in the row that starts at each line, if it can be read so."""
        try:
            return {number: len(cells) for number, cells in self._cells(quotes)}
        except BadSetting:
            return None
        finally:
            self._data.seek(0)

    def _cells(self, quotes: Quotes) -> Iterator[tuple[int, list[str]]]:
        with closing(self._lines()) as lines:
            opening = []
            for line in lines:
                opening.append("\n" if line.startswith("sep=") else line)
                if opening[-1].strip(" \t\r\n,;"):
                    break
            text, ended = itertools.chain(opening, lines), 0
            delimiter = _delimiter("".join(opening[-1:])) if self._is_csv else "\t"
            reader = csv.reader(text, delimiter=delimiter, strict=True, **_DIALECTS[quotes])
            try:
                for cells in reader:
                    number, ended = ended + 1, reader.line_num
                    if "".join(cells).strip():
                        yield number, cells
            except csv.Error as error:
                why = f"{error}; a cell that opens with a quote must close with one"
                raise BadSetting(f"cannot read {self._name} from line {ended + 1}: {why}") from None

    def _lines(self) -> Generator[str, None, None]:
        text = io.TextIOWrapper(self._data, encoding="utf-8-sig", newline="")
        try:
            yield from iter(text.readline, "")
        finally:
            if not text.closed:
                text.detach()  # or it would close the file


def _delimiter(first_line: str) -> str:
    """Spreadsheets write semicolons wherever the comma is the decimal mark."""
    return max(",;\t", key="".join(first_line.split('"')[::2]).count)


def _named(names: list[str], cells: list[str]) -> JsonObject | Refusal:
    if "".join(cells[len(names) :]).strip():
        return invalid(
            f"The row has {len(cells)} cells, and the first row names {len(names)} columns. "
            "The names must be in the first row, and a cell that holds the separator needs quotes."
        )
    # A spreadsheet may leave out a row's last cells if they are empty.
    named = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    return {name or f"column {at}": cell for at, (name, cell) in enumerate(named, 1)}
