"""One process of the proxy, as its lines show it, and whether any of those lines is missing."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from admission.proof.ledger.format import CommandLine, EndLine


class Numbers:
    """A set of numbers from 1, which is small as long as they come nearly in order."""

    def __init__(self) -> None:
        self._all_up_to = 0
        self._beyond: set[int] = set()

    def add(self, number: int) -> bool:
        """Add a number. It gives False if that was there already."""
        if number == self._all_up_to + 1 and not self._beyond:
            self._all_up_to = number
            return True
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
    """What one process wrote."""

    name: str
    version: int
    started: str = ""
    has_first_line: bool = False
    # It was started by `run`, which owes the ledger its last two lines.
    has_a_command: bool = False
    end: EndLine | None = None
    command: CommandLine | None = None
    requests: Numbers = field(default_factory=Numbers)
    results: int = 0
    # The numbers of results whose requests have not been read.
    orphans: set[int] = field(default_factory=set)
    # The prompts that it was sent, and those that were read whole, each as often as it came.
    prompts: int = 0
    whole: int = 0

    @property
    def was_killed(self) -> bool:
        """Whether it was a `run` that never came to its end."""
        return self.has_a_command and (self.end is None or self.command is None)

    def gaps(self) -> Iterator[str]:
        """Say which lines are missing from what it wrote."""
        run = f"Run {self.name}"
        if not self.has_first_line:
            yield f"{run} lacks its first line."
        sent = self.requests.greatest
        if self.end:
            sent = max(sent, self.end["requests"])
        if lost := sent - len(self.requests):
            first = self.requests.first_missing
            yield f"{run} lacks {lost:,} of its {sent:,} requests, starting with number {first}."
        if self.orphans:
            yield f"{run} has a result with no request, number {min(self.orphans)}."
        if self.end and self.end["results"] > self.results:
            lost = self.end["results"] - self.results
            yield f"{run} lacks {lost:,} of its {self.end['results']:,} results."
