"""One process of the proxy, as its lines show it, and whether any of those lines is missing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from admission.proof.ledger.format import EndLine


class Numbers:
    """A set of numbers from 1, which is small as long as they come nearly in order."""

    def __init__(self) -> None:
        self._all_up_to = 0
        self._beyond: set[int] = set()

    def add(self, number: int) -> bool:
        """False if it is there already."""
        if number in self:
            return False
        self._beyond.add(number)
        while self._all_up_to + 1 in self._beyond:
            self._all_up_to += 1
            self._beyond.remove(self._all_up_to)
        return True

    def __contains__(self, number: int) -> bool:
        return number <= self._all_up_to or number in self._beyond

    def __len__(self) -> int:
        return self._all_up_to + len(self._beyond)

    @property
    def greatest(self) -> int:
        return max(self._beyond, default=self._all_up_to)

    @property
    def first_missing(self) -> int:
        return self._all_up_to + 1


@dataclass
class Run:
    name: str
    version: int
    started: str = ""
    has_first_line: bool = False
    end: EndLine | None = None
    requests: Numbers = field(default_factory=Numbers)
    results: int = 0
    has_command: bool = False
    # The numbers of results whose requests have not been read.
    orphans: set[int] = field(default_factory=set)
    prompts: int = 0
    whole: int = 0
    # How often each prompt was answered whole. It is kept only to compare with a data set.
    answers: Counter[int] = field(default_factory=Counter)

    def gaps(self) -> Iterator[str]:
        run, last = (
            f"Run {self.name}",
            max(self.requests.greatest, self.end["requests"] if self.end else 0),
        )
        if not self.has_first_line:
            yield f"{run} lacks its first line."
        if lost := last - len(self.requests):
            first = self.requests.first_missing
            yield f"{run} lacks {lost:,} of its {last:,} requests, starting with number {first}."
        if self.orphans:
            yield f"{run} has a result with no request, number {min(self.orphans)}."
        if self.end and (lost := self.end["results"] - self.results) > 0:
            yield f"{run} lacks {lost:,} of its {self.end['results']:,} results."
        if self.end and self.end.get("commands") and not self.has_command:
            yield f"{run} lacks its last line, which says how its command ended."
