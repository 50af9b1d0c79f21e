"""Write figures into the docs, between a page's two markers."""

import os
import platform
from collections.abc import Iterable, Sequence

from bench.processes import ROOT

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


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"
