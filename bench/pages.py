"""Write figures into the docs, between a page's two markers."""

import os
import platform
from collections.abc import Iterable, Sequence

from bench.processes import ROOT

Row = list[str]
_BEGIN, _END = "<!-- measured -->\n", "<!-- /measured -->"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def machine() -> str:
    return f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"


def publish(page: str, text: str) -> None:
    print(text)
    path = ROOT / "docs" / page
    before, _, rest = path.read_text(encoding="utf-8").partition(_BEGIN)
    path.write_text(before + _BEGIN + text + rest[rest.index(_END) :], encoding="utf-8")


def compared(work: str, ours: float, baseline: str, theirs: float, unit: str = "ms") -> Row:
    """Make a row that sets a figure of the proxy's beside its baseline."""
    ratio = f"{ours / theirs:.2f}x" if ours > theirs / 2 else f"{theirs / ours:.1f}x less"
    return [work, _figure(ours, unit), f"{baseline}: {_figure(theirs, unit)}", ratio]


def _figure(value: float, unit: str) -> str:
    decimals = 0
    if value < 100:
        decimals = 1 if value >= 2 else 2
    return f"{value:,.{decimals}f} {unit}"
