"""The size of a request, and how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from admission.core.limits import UNLIMITED


class Basis(Enum):
    # The server's own count.
    SERVER = auto()
    # The count of a tokenizer in this process that has agreed with the server.
    LOCAL = auto()
    ESTIMATE = auto()
    # Counting stopped early, so the prompt has at least this many tokens.
    BOUND = auto()


class Slack(NamedTuple):
    """How far below and above a count the bill of an uncut request may lie."""

    below: int
    above: int
    # A further share of the count by which it may lie below.
    share: float = 0


# For a prompt whose rendering is known only roughly.
LOOSE = Slack(below=8, above=UNLIMITED, share=0.1)


@dataclass(frozen=True, slots=True)
class Count:
    """It is empty, and so false, for a request that runs no counted prompt."""

    # The tokens in each prompt.
    prompts: tuple[int, ...]
    # What the request should be billed. A decision's prompts share a head, which counts once.
    total: int
    # The bills that agree with it.
    usage_range: range
    basis: Basis
    # How many tokens the server may find beyond each prompt's count, which must fit too.
    margin: int = 0

    @classmethod
    def of(cls, prompts: Sequence[int], basis: Basis, total: int | None = None) -> Self:
        total = sum(prompts) if total is None else total
        return cls(tuple(prompts), total, range(total, total + 1), basis)

    @classmethod
    def lower_bound(cls, tokens: int, index: int = 0) -> Self:
        """The prompt at `index` has at least so many tokens, and no other was counted."""
        return cls((*[0] * index, tokens), tokens, range(tokens, UNLIMITED), Basis.BOUND)

    def __bool__(self) -> bool:
        return bool(self.prompts)

    @property
    def longest(self) -> int:
        return max(self.prompts)

    @property
    def exact(self) -> bool:
        return self.basis in (Basis.SERVER, Basis.LOCAL)

    @property
    def at_least(self) -> bool:
        return self.basis is Basis.BOUND

    def within(self, slack: Slack | None) -> Self:
        """The same count as an estimate, if there is any slack."""
        if slack is None or self.at_least:
            return self
        least = self.usage_range.start - slack.below - int(self.total * slack.share)
        bills = range(least, self.usage_range.stop + slack.above)
        return replace(self, usage_range=bills, basis=Basis.ESTIMATE)

    def resized(self, prompts: Sequence[int]) -> Self:
        """As sure a count, of the prompts that the server makes of those which were counted."""
        more = sum(prompts) - self.total
        bills = range(self.usage_range.start + more, self.usage_range.stop + more)
        return replace(self, prompts=tuple(prompts), total=sum(prompts), usage_range=bills)


NO_COUNT = Count.of((), Basis.ESTIMATE)
