"""The limits in force, and what a request was measured at."""

import sys
from dataclasses import dataclass
from typing import Literal, NamedTuple

# vLLM's own bound on the prompts of one request that generates.
MAX_PROMPTS = 1024
# The bound on the texts of one request that embeds, classifies or scores.
MAX_INPUTS = 16384
# Stands for a limit that is not set.
UNLIMITED = sys.maxsize


class Shape(NamedTuple):
    prompt_length: int
    new_tokens: int


class Window(NamedTuple):
    """What the server will allow one particular request."""

    model_len: int
    # A lower limit on the prompt alone, and its name.
    input_len: tuple[int, str] | None = None
    # Output that passes the model's length pushes the prompt out, so it must be limited.
    slides: bool = False
    # The server's own output limit for a request that gives none.
    default_output: int | None = None
    # Asked to cut a prompt to fit, the server leaves room for the whole output limit.
    cuts_for_output: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Limits:
    cap: int
    total_cap: int
    model_len: int
    shapes: tuple[Shape, ...] = ()
    block_size: int | None = None
    pooling_len: int | None = None
    default_max_tokens: int | None = None
    clamp: bool = False
    # How a refusal names the cap.
    cap_name: str = "the cap, which --cap sets"
    # These three are the Window's.
    input_len: tuple[int, str] | None = None
    slides: bool = False
    cuts_for_output: bool = False

    @property
    def sets_output(self) -> bool:
        return bool(self.slides or self.shapes or self.block_size or self.default_max_tokens)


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

    def __bool__(self) -> bool:
        return bool(self.prompts)

    @property
    def longest(self) -> int:
        return max(self.prompts)

    def agrees_with(self, billed: int) -> bool:
        if self.source == "estimate":
            return True
        if self.margin:
            # A batch may be padded to its longest, and a count that errs high cuts nothing.
            return billed <= (self.longest + self.margin) * len(self.prompts)
        return billed == self.total or not self.exact

    @classmethod
    def lower_bound(cls, tokens: int, index: int = 0) -> "Count":
        """The prompt at `index` has at least so many tokens, and no other was counted."""
        return cls((*[0] * index, tokens), tokens, exact=False, at_least=True)

    @classmethod
    def none(cls) -> "Count":
        return cls((), 0, source="estimate")
