"""The limits in force, and what a request was measured at."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# vLLM's own bound on the prompts of one request.
MAX_PROMPTS = 1024


class Shape(NamedTuple):
    prompt_length: int
    new_tokens: int


@dataclass(frozen=True, slots=True)
class Limits:
    cap: int
    total_cap: int
    model_len: int
    shapes: tuple[Shape, ...] = ()
    block_size: int | None = None
    pooling_len: int | None = None
    default_max_tokens: int | None = None
    clamp: bool = False
    # Asked to cut a prompt to fit, the server leaves room for the whole output limit.
    cuts_for_output: bool = True

    @property
    def sets_output(self) -> bool:
        return bool(self.shapes or self.block_size or self.default_max_tokens)


@dataclass(slots=True)
class Count:
    # The tokens in each prompt.
    prompts: tuple[int, ...]
    # What will be billed. For a decision it is less than their sum, since they share a head.
    total: int
    exact: bool = True
    # Counting stopped early, far past every limit.
    at_least: bool = False
    # How many tokens the server may find beyond each count.
    margin: int = 0
    # "estimate" is a count that a different bill would say nothing about.
    source: Literal["server", "local", "estimate"] = "server"

    @property
    def longest(self) -> int:
        return max(self.prompts)

    def agrees_with(self, billed: int) -> bool:
        if self.margin and self.source != "estimate":
            # A batch may be padded to its longest, and a count that errs high cuts nothing.
            return billed <= (self.longest + self.margin) * len(self.prompts)
        return billed == self.total or not self.exact

    @classmethod
    def lower_bound(cls, tokens: int) -> "Count":
        return cls((tokens,), tokens, exact=False, at_least=True)
