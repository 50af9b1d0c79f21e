"""What `check` prints. It keeps tallies and no verdicts, so memory does not grow with the file."""

import json
import sys
from dataclasses import dataclass
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from admission.commands.requestfile import RequestFile
from admission.errors import Code, Refusal
from admission.logs import printable
from admission.model import Refuse, Verdict

_BINS = 10
_BAR_WIDTH = 30


@dataclass(frozen=True, slots=True)
class Judged:
    line: int
    # None if the line is not a request at all.
    path: str | None
    custom_id: Any
    verdict: Verdict

    @property
    def refusal(self) -> Refusal | None:
        return self.verdict.refusal if isinstance(self.verdict, Refuse) else None


class Report:
    def __init__(self, cap: int, source: RequestFile, *, as_json: bool) -> None:
        self._cap = cap
        self._source = source
        self._as_json = as_json
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not sys.stderr.isatty(),
        )
        self._task = self._progress.add_task("", total=source.size)
        # The last bin is for what is over the cap.
        self._sizes = [0] * (_BINS + 1)
        self._too_long = 0
        self.lines = self.requests = self.refused = 0

    def __enter__(self) -> Self:
        if not self._progress.disable:
            self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def add(self, judged: Judged) -> None:
        count, refusal = judged.verdict.count, judged.refusal
        self.lines += 1
        self.requests += judged.path is not None or (
            refusal is not None and refusal.code is Code.BODY_TOO_LARGE
        )
        self.refused += refusal is not None
        self._too_long += refusal is not None and refusal.code is Code.CONTEXT_LENGTH_EXCEEDED
        if count:
            self._sizes[min(max(count.longest - 1, 0) * _BINS // self._cap, _BINS)] += 1
        if self._as_json:
            where = {"line": judged.line, "custom_id": judged.custom_id, "route": judged.path}
            print(json.dumps(where | judged.verdict.summary()))
        elif refusal:
            print(printable(_describe(judged)))
        if not self._progress.disable:
            tally = f"{self.lines} lines, {self.refused} refused"
            self._progress.update(self._task, completed=self._source.position, description=tally)

    def summarise(self) -> None:
        if self._as_json:
            return
        if any(self._sizes):
            self._console.print(
                f"\nLongest prompt of each request, against the cap of {self._cap}:"
            )
            self._console.print(self._histogram())
        if (under_cap := self._too_long - self._sizes[_BINS]) > 0:
            self._console.print(f"Within the cap, but over another limit on length: {under_cap}")
        fit = self.lines - self.refused
        style = "bold red" if self.refused else "bold green"
        self._console.print(
            f"\n{fit} of {self.lines} fit; {self.refused} would be refused.", style=style
        )

    def _histogram(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for justify in ("right", "right", "left"):
            table.add_column(justify=justify)
        for index, requests in enumerate(self._sizes):
            over = index == _BINS
            label = f"over {self._cap}" if over else f"up to {-(-self._cap * (index + 1) // _BINS)}"
            bar = "#" * -(-requests * _BAR_WIDTH // max(self._sizes))
            table.add_row(label, str(requests), bar, style="red" if over and requests else None)
        return table


def _describe(judged: Judged) -> str:
    count, refusal = judged.verdict.count, judged.refusal
    assert refusal
    named = "" if judged.custom_id is None else f" ({str(judged.custom_id)[:80]})"
    said = refusal.message
    if refusal.excess and refusal.excess.tokens > 0:
        at_least = "at least " if count and count.at_least else ""
        said = f"{at_least}{refusal.excess.tokens} over: {refusal.excess.detail}"
    return f"line {judged.line}{named}: {refusal.code}: {said}"
