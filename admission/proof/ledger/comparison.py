"""A run compared with its data: each record needs a whole answer of its own."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import TypeAdapter

from admission.core.jsonbody import JsonObject
from admission.proof.ledger.outcomes import Outcomes

# How a record failed, and the same in words.
FAILURES = {
    "partial": "arrived in part",
    "refused": "refused",
    "spoilt": "sent, but not answered whole",
    "absent": "never sent whole",
    "unsent": "never sent",
    "too_short": "too short to tell",
    "unreadable": "unreadable in the data set",
}


@dataclass(frozen=True)
class Failure:
    # The record's id, or its number where it has none.
    id: Any
    outcome: str
    share: float | None


@dataclass
class Comparison:
    """It is plain data, since `run` keeps it in the ledger."""

    # With "records", what surrounds each record in its prompt is not proved.
    proves: Literal["prompts", "records"] = "prompts"
    records: int = 0
    failures: list[Failure] = field(default_factory=list)
    # The distinct prompts that match no record.
    unmatched: int = 0
    # For each run, the records that it had answered whole, and its prompts that match none.
    runs: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The SHA-256 of each file of data, by its name.
    digests: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: JsonObject) -> Self:
        return TypeAdapter(cls).validate_python(stored)

    @property
    def missing(self) -> list[Any]:
        return [failure.id for failure in self.failures]

    @property
    def cut_runs(self) -> list[str]:
        """Such a run sent other prompts in place of some records, whatever the other runs did."""
        several = self.runs.items() if len(self.runs) > 1 else ()
        return [name for name, (whole, unmatched) in several if unmatched and whole < self.records]

    def fail(self, name: Any, outcome: str, share: float | None = None) -> None:
        self.failures.append(Failure(name, outcome, share))


class Claims:
    """Hands out the whole answers of a ledger to records, each answer once."""

    def __init__(self, run: Outcomes, found: Comparison) -> None:
        self._run, self._found = run, found
        # The prompts of each thing that can be claimed: a fingerprint, or a record's digest.
        self._prompts = defaultdict[Hashable, list[int]](list)
        for key, (digest, _, _) in run.matches.items() if found.proves == "records" else ():
            self._prompts[digest].append(key)
        self._matched: set[int] = set()
        # What each run has left to hand out.
        self._left = {
            name: self._supply(one.answers) for name, one in run.runs.items() if one.prompts
        }
        self._whole = Counter[str]()
        self._in_all = sum(self._left.values(), Counter[Hashable]())

    def claim(self, name: Any, wanted: Sequence[Hashable], absent: str) -> None:
        """`absent` is the record's outcome if no prompt is its."""
        needed = Counter(wanted)
        keys = [key for one in needed for key in self._keys(one)]
        self._found.records += 1
        self._matched.update(keys)
        shares = [self._run.matches[key][1] for key in keys if self._found.proves == "records"]
        outcomes = set(map(self._run.outcome, keys))
        for run, left in self._left.items():
            self._whole[run] += _take(left, needed)
        if min(shares, default=1) < 1:
            self._found.fail(name, "partial", min(shares))
        elif not _take(self._in_all, needed):
            sent = outcomes - {"whole"}
            self._found.fail(name, "refused" if "refused" in sent else "spoilt" if sent else absent)

    def finish(self) -> None:
        self._found.unmatched = sum(key >= 0 for key in self._run.prompts.keys() - self._matched)
        for name in self._left:
            unmatched = self._run.runs[name].answers.keys() - self._matched
            self._found.runs[name] = self._whole[name], len(unmatched)

    def _keys(self, wanted: Hashable) -> Iterable[int]:
        if isinstance(wanted, int):
            return [wanted] if wanted in self._run.prompts else []
        return self._prompts.get(wanted, ())

    def _supply(self, answers: Counter[int]) -> Counter[Hashable]:
        supply = Counter[Hashable]()
        for key, times in answers.items():
            if self._run.outcome(key) != "whole":
                continue
            if self._found.proves == "prompts":
                supply[key] = times
            elif match := self._run.matches.get(key):
                supply[match[0]] += times * match[2]
        return supply


def _take(left: Counter[Hashable], needed: Counter[Hashable]) -> bool:
    if enough := bool(needed) and all(left[one] >= times for one, times in needed.items()):
        left.subtract(needed)
    return enough
