"""What became of one distinct prompt for one model, however often it was sent."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple


class Outcome(IntEnum):
    """Of all that happened to a prompt, the first in this order is its outcome.

    So an answer that cannot be trusted spoils it for good, and a whole one makes up for a refusal.
    """

    SHADOWED = auto()
    UNCOUNTED = auto()
    MISMATCHED = auto()
    UNCHECKED = auto()
    WHOLE = auto()
    REFUSED = auto()
    UNANSWERED = auto()


class Sighting(NamedTuple):
    """The record that the search found in a prompt."""

    digest: str
    # It is below 1 if the prompt holds only a part of a text, or lacks one that --field named.
    share: float
    # It is 0 for a decision's further questions, which are no further askings of the record.
    weight: int
    # The positions, among the record's texts, of those that it holds whole. Version 2 has None.
    whole_texts: list[int] | None = None
    # A text of which it holds a part is there to its end.
    reaches_an_end: bool = False


@dataclass(slots=True)
class Prompt:
    """The tallies of one prompt."""

    outcome: Outcome = Outcome.UNANSWERED
    # It is 0 if the prompt was never counted.
    tokens: int = 0
    # Reported usage has agreed with its count.
    is_confirmed: bool = False
    times_sent: int = 0
    times_whole: int = 0
    answers: int = 0
    # Of those answers, the ones that stopped at each party's output limit.
    stopped_by_client: int = 0
    stopped_by_proxy: int = 0
    stopped_by_server: int = 0

    @property
    def stopped_unasked(self) -> int:
        """The answers that stopped at a limit which the client did not set."""
        return self.stopped_by_proxy + self.stopped_by_server

    def absorb(self, other: "Prompt") -> None:
        """Add the tallies of what has turned out to be the same prompt."""
        self.outcome = min(self.outcome, other.outcome)
        self.tokens = max(self.tokens, other.tokens)
        self.is_confirmed |= other.is_confirmed
        self.times_sent += other.times_sent
        self.times_whole += other.times_whole
        self.answers += other.answers
        self.stopped_by_client += other.stopped_by_client
        self.stopped_by_proxy += other.stopped_by_proxy
        self.stopped_by_server += other.stopped_by_server
