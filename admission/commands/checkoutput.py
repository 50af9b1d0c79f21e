"""What `check` prints. It keeps tallies and no verdicts, so memory does not grow with the file."""

import json
import sys
from collections import Counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from admission.core.count import Count
from admission.core.errors import Code, Refusal
from admission.core.limits import UNLIMITED
from admission.core.verdict import Verdict
from admission.proof.datasets.datafile import DataFile, Folder
from admission.proof.datasets.records import Record
from admission.proof.ledger import sizes
from admission.runtime.logs import printable

_MOST_FIELDS_NAMED = 20


class IgnoredFields:
    """The large fields that no prompt was made from, so that a wrong reading shows."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[int, int]] = {}

    def add(self, record: Record) -> None:
        for name, size in record.ignored:
            if name in self._found or len(self._found) < _MOST_FIELDS_NAMED:
                rows, most = self._found.get(name, (0, 0))
                self._found[name] = rows + 1, max(most, size)

    def warnings(self) -> list[str]:
        return [
            f"The field `{name[:80]}` was ignored in {rows} of the rows, where it has up to {most} "
            "characters. If the model is to read it, name it in --template."
            for name, (rows, most) in self._found.items()
        ]


class CheckOutput:
    def __init__(self, cap: int, source: DataFile | Folder, *, as_json: bool) -> None:
        self._cap = cap
        self._source = source
        self._as_json = as_json
        self.progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not sys.stderr.isatty(),
        )
        self._task = self.progress.add_task("", total=source.size)
        self._sizes = Counter[int]()
        self._ignored = IgnoredFields()
        self._least_cap = self._too_long = self._inexact = 0
        self.lines = self.objects = self.refused = 0

    def add(self, record: Record, verdict: Verdict) -> None:
        count, refusal = verdict.count, verdict.refusal
        self.lines += 1
        self.objects += record.path is not None or (
            refusal is not None and refusal.code is Code.BODY_TOO_LARGE
        )
        self.refused += refusal is not None
        self._ignored.add(record)
        if count:
            self._sizes[count.longest] += 1
            self._inexact += not count.exact
            self._too_long += bool(refusal and refusal.code is Code.CONTEXT_LENGTH_EXCEEDED)
            # Unless it is set apart, the cap also bounds a decision's total.
            is_decision = "questions" in record.content
            self._least_cap = max(self._least_cap, count.total if is_decision else count.longest)
        if self._as_json:
            where = {"line": record.number, "custom_id": record.id, "route": record.path}
            ignored = {"ignored": [name for name, _ in record.ignored]}
            print(json.dumps(where | verdict.summary() | ignored))
        elif refusal:
            print(printable(_describe(record, refusal, count)))
        tally = f"{self.lines} lines, {self.refused} refused"
        self.progress.update(self._task, completed=self._source.position, description=tally)

    def summarise(self) -> None:
        warnings = [printable(warning) for warning in self._ignored.warnings()]
        if self._as_json:
            for warning in warnings:
                print(warning, file=sys.stderr)
            return
        if self._sizes:
            print("", *self._describe_sizes(), sep="\n")
        but = ", but not all of each row was read" if warnings else ""
        fit = self.lines - self.refused
        verdict = f"{fit} of {self.lines} fit{but}; {self.refused} would be refused."
        print("", *warnings, verdict, sep="\n")

    def _describe_sizes(self) -> list[str]:
        has_cap = self._cap != UNLIMITED
        bins = sizes.histogram(self._sizes, self._cap if has_cap else max(*self._sizes, 1))
        against = f", against the cap of {self._cap}" if has_cap else ""
        lines = [f"Longest prompt of each request{against}:", *sizes.drawn(bins)]
        if (under_cap := self._too_long - bins[-1].prompts) > 0:
            lines.append(f"Within the cap, but over another limit on length: {under_cap}")
        lines.append(sizes.in_words(self._sizes))
        if self._inexact:
            lines.append(f"{self._inexact} of the counts are inexact.")
        return [
            *lines,
            f"The smallest cap that admits everything is {self._least_cap}, "
            "if the server takes that much.",
        ]


def _describe(record: Record, refusal: Refusal, count: Count) -> str:
    named = "" if record.id is None else f" ({str(record.id)[:80]})"
    said = refusal.message
    if refusal.excess and refusal.excess.tokens > 0:
        at_least = "at least " if count.is_lower_bound else ""
        said = f"{at_least}{refusal.over} over: {refusal.excess.detail}"
    return f"line {record.number}{named}: {refusal.code}: {said}"
