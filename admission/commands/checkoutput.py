"""What `check` prints. It keeps tallies and no verdicts, so memory does not grow with the file."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from admission.core.count import Count
from admission.core.errors import Code, Refusal
from admission.core.limits import UNLIMITED
from admission.core.verdict import Verdict
from admission.proof.datasets.datafile import DataFile, Folder
from admission.proof.datasets.records import Record
from admission.proof.verdict import sizes
from admission.proof.verdict.words import counted, listed
from admission.runtime.logs import printable

_MOST_FIELDS_NAMED = 20


class IgnoredFields:
    """The large fields that no prompt was made from, so that a wrong reading shows."""

    def __init__(self) -> None:
        # For each field, the rows that have it, and its greatest size.
        self._rows = Counter[str]()
        self._most_chars = Counter[str]()
        self._advice = ""

    def add(self, record: Record) -> None:
        for name, chars in record.ignored:
            if name in self._rows or len(self._rows) < _MOST_FIELDS_NAMED:
                self._advice = record.how_to_read_a_field
                self._rows[name] += 1
                self._most_chars[name] = max(self._most_chars[name], chars)

    def warnings(self) -> list[str]:
        return [
            f"The field `{name[:80]}` was ignored in {rows} of the rows, where it has up to "
            f"{self._most_chars[name]} characters. "
            f"If the model is to read it, {self._advice}."
            for name, rows in self._rows.items()
        ]


class CheckOutput:
    """Prints each verdict as it comes, and a summary at the end."""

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
        # How many rows were counted for each route, and from which of their fields.
        self._routes = Counter[str]()
        self._fields = defaultdict[str, dict[str, None]](dict)
        # The smallest cap that would admit every request so far.
        self._least_cap = 0
        self._too_long = 0
        self._is_any_over_the_servers_limit = False
        self._inexact = 0
        self.lines = 0
        self.readable_lines = 0
        self.refused = 0

    def add(self, record: Record, verdict: Verdict) -> None:
        """Print one record's verdict, and add it to the tallies."""
        self._tally(record, verdict)
        if self._as_json:
            where = {"line": record.number, "custom_id": record.id, "route": record.path}
            ignored = [name for name, _ in record.ignored]
            read = {"fields": record.counted_fields, "ignored": ignored}
            print(json.dumps(where | verdict.summary() | read))
        elif verdict.refusal:
            print(printable(_describe(record, verdict.refusal, verdict.count)))
        description = f"{self.lines} lines, {self.refused} refused"
        self.progress.update(self._task, completed=self._source.position, description=description)

    def summarise(self) -> None:
        """Print what all the records came to."""
        warnings = self._ignored.warnings()
        doubts = list(warnings)
        if self._source.doubt_about_header:
            doubts.append(self._source.doubt_about_header)
        if self._as_json:
            for doubt in doubts:
                print(printable(doubt), file=sys.stderr)
            return
        notes = [printable(note) for note in (*self._what_was_counted(), *doubts)]
        if self._sizes:
            print("", *self._describe_sizes(), sep="\n")
        fit = f"{self.lines - self.refused} of {self.lines} fit"
        if warnings:
            fit += ", but not all of each row was read"
        print("", *notes, f"{fit}; {self.refused} would be refused.", sep="\n")

    def _what_was_counted(self) -> Iterator[str]:
        for route, rows in self._routes.items():
            fields = listed(f"`{name[:80]}`" for name in self._fields[route])
            sentence = f"{counted(rows, 'row')} counted for {route}, from {fields}."
            if route == "/v1/completions" and "prompt" in self._fields[route]:
                sentence += (
                    " Those are bare completions, with no chat template. "
                    'To count them as chats, give --template "{prompt}".'
                )
            yield sentence

    def _tally(self, record: Record, verdict: Verdict) -> None:
        code = verdict.refusal.code if verdict.refusal else None
        self.lines += 1
        if record.path is not None or code is Code.BODY_TOO_LARGE:
            self.readable_lines += 1
        if verdict.refusal:
            self.refused += 1
        self._ignored.add(record)
        if verdict.refusal and verdict.refusal.excess and not verdict.refusal.excess.is_over_a_cap:
            self._is_any_over_the_servers_limit = True

        count = verdict.count
        if not count:
            return
        self._sizes[count.longest] += 1
        route = str(record.path)[:80]
        if route in self._routes or len(self._routes) < _MOST_FIELDS_NAMED:
            self._routes[route] += 1
            self._fields[route] |= dict.fromkeys(record.counted_fields[:_MOST_FIELDS_NAMED])
        if not count.exact:
            self._inexact += 1
        if code is Code.CONTEXT_LENGTH_EXCEEDED:
            self._too_long += 1
        # Unless it is set apart, the cap also bounds a decision's total.
        is_decision = "questions" in record.text_fields
        self._least_cap = max(self._least_cap, count.total if is_decision else count.longest)

    def _describe_sizes(self) -> list[str]:
        if self._cap == UNLIMITED:
            title = "Longest prompt of each request:"
            bins = sizes.histogram(self._sizes, max(*self._sizes, 1))
        else:
            title = f"Longest prompt of each request, against the cap of {self._cap}:"
            bins = sizes.histogram(self._sizes, self._cap)
        lines = [title, *sizes.drawn(bins)]
        over_the_cap = bins[-1].prompts
        if self._too_long > over_the_cap:
            others = self._too_long - over_the_cap
            lines.append(f"{counted(others, 'request')} fit the cap, but not the server's limits.")
        lines.append(sizes.in_words(self._sizes))
        if self._inexact:
            lines.append(f"{self._inexact} of the counts are inexact.")
        if not self._is_any_over_the_servers_limit:
            lines.append(
                f"The smallest cap that admits everything is {self._least_cap}, "
                "if the server takes that much."
            )
        return lines


def _describe(record: Record, refusal: Refusal, count: Count) -> str:
    where = f"line {record.number}"
    if record.id is not None:
        where += f" ({str(record.id)[:80]})"
    why = refusal.message
    if refusal.excess and refusal.excess.tokens > 0:
        at_least = "at least " if count.is_lower_bound else ""
        why = f"{at_least}{refusal.over} over: {refusal.excess.detail}"
    return f"{where}: {refusal.code}: {why}"
