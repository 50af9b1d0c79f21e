"""The size of a request, and how sure that is."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from admission.core.limits import UNLIMITED


class Basis(Enum):
    """What a count rests on."""

    # The server's own count.
    SERVER = auto()
    # A tokenizer in this process that has agreed with the server's (see counting/trust.py).
    TRUSTED = auto()
    # Nothing has confirmed it, as on a server with no /tokenize, or a part of it is a guess.
    ESTIMATE = auto()
    # Counting stopped early, so the prompt has at least this many tokens.
    BOUND = auto()


class Slack(NamedTuple):
    """How far below and above a count the usage of an uncut request may lie."""

    below: int
    above: int
    # A further share of the count by which it may lie below.
    share: float = 0


# For a prompt whose rendering is known only roughly.
LOOSE = Slack(below=8, above=UNLIMITED, share=0.1)
# For a count in doubt on a server that cuts unasked. Any wider range could hide a cut.
NO_SLACK = Slack(below=0, above=0)


@dataclass(frozen=True, slots=True)
class Count:
    """The tokens in a request. It is empty, and so false, if no counted prompt is run."""

    # The tokens in each prompt.
    prompts: tuple[int, ...]
    # The usage that the server should report. A decision's prompts share a head, which counts once.
    total: int
    # Any usage in this range agrees with the count.
    usage_range: range
    basis: Basis
    # How many tokens the server may find beyond each prompt's count, which must fit too.
    margin: int = 0
    # Set if a reply's usage is to confirm counts of this form (see doubt.py).
    doubted_form: Hashable = None

    @classmethod
    def of(cls, prompts: Sequence[int], basis: Basis, total: int | None = None) -> Self:
        """Make a count that only one usage agrees with. By default, that is the prompts' sum."""
        if total is None:
            total = sum(prompts)
        return cls(tuple(prompts), total, range(total, total + 1), basis)

    @classmethod
    def lower_bound(cls, tokens: int, index: int = 0) -> Self:
        """Say that the prompt at `index` has at least so many tokens. No other was counted."""
        earlier_prompts = (0,) * index
        return cls((*earlier_prompts, tokens), tokens, range(tokens, UNLIMITED), Basis.BOUND)

    def __bool__(self) -> bool:
        return bool(self.prompts)

    @property
    def longest(self) -> int:
        return max(self.prompts)

    @property
    def index_of_longest(self) -> int:
        return self.prompts.index(self.longest)

    @property
    def exact(self) -> bool:
        return self.basis in (Basis.SERVER, Basis.TRUSTED)

    @property
    def is_lower_bound(self) -> bool:
        return self.basis is Basis.BOUND

    def within(self, slack: Slack | None) -> Self:
        """Give the same count as an estimate, if there is any slack."""
        if slack is None or self.is_lower_bound:
            return self
        start = self.usage_range.start - slack.below - int(self.total * slack.share)
        stop = self.usage_range.stop + slack.above
        return replace(self, usage_range=range(start, stop), basis=Basis.ESTIMATE)

    def plus(self, other: Self) -> Self:
        """Give the count of a request that runs these prompts and some others."""
        if not self:
            return other
        least = self.usage_range[0] + other.usage_range[0]
        most = self.usage_range[-1] + other.usage_range[-1]
        return replace(
            self,
            prompts=self.prompts + other.prompts,
            total=self.total + other.total,
            usage_range=range(least, most + 1),
            basis=self.basis if other.exact else other.basis,
        )

    def resized(self, prompts: Sequence[int]) -> Self:
        """Give as sure a count of other prompts, which the server makes of those counted."""
        total = sum(prompts)
        growth = total - self.total
        usage_range = range(self.usage_range.start + growth, self.usage_range.stop + growth)
        return replace(self, prompts=tuple(prompts), total=total, usage_range=usage_range)


NO_COUNT = Count.of((), Basis.ESTIMATE)
