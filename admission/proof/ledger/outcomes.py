"""What became of each distinct prompt of a run, gathered from its ledgers in little memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from admission.apis.fingerprint import IDS
from admission.core.count import LOOSE
from admission.core.jsonbody import JsonObject
from admission.proof.ledger.format import CommandLine, Line, RequestLine, ResultLine, RunLine
from admission.proof.ledger.reader import Reader
from admission.proof.ledger.runs import Run

# Of all that happened to a prompt, the first in this order is its outcome: an answer that cannot
# be trusted spoils it for good, and a whole one makes up for a refusal.
OUTCOMES = ("shadowed", "uncounted", "mismatched", "unchecked", "whole", "refused", "unanswered")
_SHADOWED, _UNCOUNTED, _MISMATCHED, _UNCHECKED, _WHOLE, _REFUSED, _UNANSWERED, _CONFIRMED = (
    1 << n for n in range(8)
)
# A prompt's size is kept above those bits, in one integer.
_SIZE_SHIFT = 8
_MOST_REFUSALS_KEPT = 10_000


@dataclass(frozen=True, slots=True)
class RefusedRequest:
    id: str
    code: str | None
    tokens: int | None
    limit: int | None
    over: int | None


class _Sent(NamedTuple):
    keys: Sequence[int]
    total: int
    exact: bool


class Outcomes:
    def __init__(self, *, counts_answers: bool) -> None:
        self._counts_answers = counts_answers
        self.requests = self.inexact = self.torn_lines = 0
        self.hit_output_limit = self.hit_written_limit = 0
        # Stands for the requests that failed before their bodies were read, as in an overload.
        self.bodies_unseen = 0
        self.has_token_ids = False
        self.runs: dict[str, Run] = {}
        self.commands: list[CommandLine] = []
        # Each distinct server and set of limits that was in force, in order.
        self.settings: list[JsonObject] = []
        self.first_time = self.last_time = ""
        # The prompts that were forwarded with unread text, by its place.
        self.unread = defaultdict[str, set[int]](set)
        # The sizes of each named client's prompts, and its own cap if it has one.
        self.client_sizes = defaultdict[str, Counter[int]](Counter)
        self.client_caps: dict[str, int | str] = {}
        # Under --field: the record that each prompt holds, how much of it, and its weight.
        self.matches: dict[int, tuple[str, float, int]] = {}
        self.searched = False
        self.prompts: dict[int, int] = {}
        self._refusals: dict[int, RefusedRequest] = {}
        # Rotation can part a request from its result, and files can be given in any order.
        self._awaiting: dict[tuple[str, int], _Sent] = {}
        self._early: dict[tuple[str, int], ResultLine] = {}

    @classmethod
    def read(cls, names: Iterable[str], *, counts_answers: bool = False) -> "Outcomes":
        self, reader = cls(counts_answers=counts_answers), Reader()
        for line in (line for name in names for line in reader.lines(name)):
            try:
                self._add(line)
            except (AttributeError, KeyError, TypeError, ValueError):
                raise reader.damaged() from None
        self.torn_lines = reader.torn
        return self

    def outcome(self, key: int) -> str | None:
        return _outcome(self.prompts[key] % (1 << _SIZE_SHIFT)) if key in self.prompts else None

    def tally(self) -> dict[str, int]:
        found = Counter(map(self.outcome, self.prompts))
        return {name: found[name] for name in OUTCOMES}

    def confirmed(self) -> int:
        """How many of the whole prompts had a bill that agreed with their count."""
        billed = (key for key, state in self.prompts.items() if state & _CONFIRMED)
        return sum(self.outcome(key) == "whole" for key in billed)

    def sizes(self) -> Counter[int]:
        """How many prompts there are of each size. One that was never counted has none."""
        found = Counter(state >> _SIZE_SHIFT for state in self.prompts.values())
        del found[0]
        return found

    def refusals(self) -> list[RefusedRequest]:
        """Those that no retry made up for, the furthest over first."""
        standing = (one for key, one in self._refusals.items() if self.outcome(key) == "refused")
        return sorted(standing, key=lambda one: -(one.over or 0))

    def add_command(self, line: CommandLine) -> None:
        program, status = str(line["program"]), _number(line["status"])
        if run := self.runs.get(line["run"]):
            run.has_command = True
        self.commands.append(
            line | {"program": program, "status": status, "comparison": line["comparison"]}
        )

    def _add(self, line: Line) -> None:
        if (run := self.runs.get(line["run"])) is None:
            run = self.runs[line["run"]] = Run(str(line["run"]), line["version"])
        if line["type"] == "request":
            if run.requests.add(_number(line["n"])):  # a file may be given twice
                self._add_request(line, run)
        elif line["type"] == "result":
            self._add_result(line, run)
        elif line["type"] == "run":
            self._add_run(line, run)
        elif line["type"] == "end":
            run.end = line | {
                "requests": _number(line["requests"]),
                "results": _number(line["results"]),
            }
        elif line["type"] == "command":
            self.add_command(line)

    def _add_run(self, line: RunLine, run: Run) -> None:
        run.has_first_line |= bool(line.get("first", line["version"] == 1))
        run.started = min(run.started or "~", line["time"])
        self.client_caps |= line.get("caps", {})
        shown: JsonObject = {"server": line["server"], "models": dict(line["models"])}
        shown |= {"limits": dict(line["limits"]), "shadow": line["shadow"]}
        if line["server"] and shown not in self.settings:
            self.settings.append(shown)

    def _add_request(self, line: RequestLine, run: Run) -> None:
        self.requests += 1
        self.inexact += line["exact"] is False and line["verdict"] != "refused"
        self.first_time = min(self.first_time or "~", line["time"])
        self.last_time = max(self.last_time, line["time"])
        # A body that was never read is a prompt that nothing can show to have been sent again.
        keys = [key_of(one) for one in line["prompts"]] or [-self.requests]
        self.bodies_unseen += not line["prompts"] and line["verdict"] != "refused"
        self.has_token_ids |= any(one.startswith(IDS) for one in line["prompts"])
        self.searched |= "records" in line
        for key, match in zip(keys, line.get("records", ()), strict=False):
            self.matches |= {key: (str(match[0]), float(match[1]), int(match[2]))} if match else {}
        run.prompts += len(keys)
        self._add_sizes(line, keys)
        if line["verdict"] in ("admitted", "shadowed", "forwarded"):
            for place in line.get("unread", ()):
                self.unread[str(place)].update(keys)
            if line["verdict"] == "forwarded":
                self._mark(keys, _UNCOUNTED)
            number = run.name, line["n"]
            self._awaiting[number] = _Sent(keys, line["total"] or 0, bool(line["exact"]))
            if result := self._early.pop(number, None):
                run.orphans.discard(line["n"])
                self._add_result(result, run)

    def _add_sizes(self, line: RequestLine, keys: list[int]) -> None:
        sizes = list(map(_number, line["tokens"]))
        if len(sizes) != len(keys):
            sizes = [max(sizes, default=0)] * len(keys)
        mark = {"refused": _REFUSED, "shadowed": _SHADOWED}.get(line["verdict"], _UNANSWERED)
        for key, size in zip(keys, sizes, strict=True):
            state = self.prompts.get(key, 0)
            if line["client"] and size and not state >> _SIZE_SHIFT:
                self.client_sizes[str(line["client"])][size] += 1
            size_bits = max(size, state >> _SIZE_SHIFT) << _SIZE_SHIFT
            self.prompts[key] = size_bits | state % (1 << _SIZE_SHIFT) | mark
        if mark == _REFUSED and len(self._refusals) < _MOST_REFUSALS_KEPT:
            size, over = max(sizes), (line.get("limit"), line.get("over") and _number(line["over"]))
            refused = RefusedRequest(line["id"], line.get("code"), size or None, *over)
            self._refusals[keys[sizes.index(size)]] = refused

    def _add_result(self, line: ResultLine, run: Run) -> None:
        if (sent := self._awaiting.pop((run.name, line["n"]), None)) is None:
            if _number(line["n"]) not in run.requests:
                self._early[run.name, line["n"]] = line
                run.orphans.add(line["n"])
            return
        keys, billed = sent.keys, line["billed"] or 0
        run.results += 1
        self.hit_output_limit += line["hit_output_limit"]
        self.hit_written_limit += line.get("hit_written_limit", False)
        if line["mismatch"]:
            self._mark(keys, _MISMATCHED)
        elif line["verdict"] in ("shadowed", "refused"):
            self._mark(keys, _SHADOWED if line["verdict"] == "shadowed" else _REFUSED)
        elif line["verdict"] == "admitted" and line["answered"]:
            # Where the line does not say, a bill confirms a count that it is not far below.
            least = sent.total - (0 if sent.exact else LOOSE.below * len(keys))
            confirmed = line.get("confirmed", billed >= max(least, 1))
            if confirmed or sent.exact:
                self._mark(keys, _WHOLE | _CONFIRMED * confirmed)
                run.whole += len(keys)
                run.answers.update(keys if self._counts_answers else ())
            else:
                self._mark(keys, _UNCHECKED)

    def _mark(self, keys: Sequence[int], mark: int) -> None:
        for key in keys:
            self.prompts[key] |= mark


def key_of(fingerprint: str) -> int:
    return int(fingerprint.removeprefix(IDS), 16)


def _number(value: object) -> int:
    if not (isinstance(value, int) and 0 <= value < 2**63):
        raise TypeError
    return value


@cache
def _outcome(marks: int) -> str:
    return next(name for bit, name in enumerate(OUTCOMES) if marks >> bit & 1)
