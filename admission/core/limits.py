"""The limits in force on a request."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# vLLM's own bound on the prompts of one request that generates.
MAX_PROMPTS = 1024
# The bound on the texts of one request that embeds, classifies or scores.
MAX_INPUTS = 16384
# The bound on the messages, parts and other texts of one conversation.
MAX_TEXTS = 100_000
# A request may expand to this many bytes, and this many times its own size.
FREE_EXPANSION_BYTES = 1024 * 1024
MAX_EXPANSION = 64
# The bound on a name or a role, which a server may repeat for each of many items.
MAX_LABEL = 1024
# Stands for a limit that is not set.
UNLIMITED = sys.maxsize
CLIENTS_CAP = "this client's own cap"


class Shape(NamedTuple):
    """One of Spyre's warmup shapes."""

    prompt_length: int
    new_tokens: int


class InputLimit(NamedTuple):
    """A limit on the prompt alone, and its name in a refusal."""

    tokens: int
    name: str


class Window(NamedTuple):
    """What the server will allow one particular request."""

    model_len: int
    # Set where the prompt has a lower limit than the context length.
    input_limit: InputLimit | None = None
    # The server's own output limit for a request that gives none.
    default_output: int | None = None
    # Asked to cut a prompt to fit, the server leaves room for the whole output limit.
    cuts_for_output: bool = False
    # A sentence on how to make the server take so many tokens.
    advice: Callable[[int], str] | None = None
    # It generates again after the model's reasoning, with the whole output limit each time.
    generates_twice: bool = False
    # Set where a prompt and its output together have a lower limit than the context length.
    most_with_output: int = UNLIMITED

    @property
    def longest_input(self) -> int:
        return self.input_limit.tokens if self.input_limit else self.model_len


_ANY_WINDOW = Window(UNLIMITED)


@dataclass(frozen=True, slots=True)
class Limits:
    """The server's window, together with the settings and the hardware's shapes."""

    cap: int
    total_cap: int
    model_len: int
    shapes: tuple[Shape, ...] = ()
    block_size: int | None = None
    pooling_len: int | None = None
    default_max_tokens: int | None = None
    clamp: bool = False
    # A prompt that leaves less than this for the output is too long.
    min_output: int | None = None
    # The cap is a named client's, so --cap would not change it.
    cap_is_clients_own: bool = False
    window: Window = _ANY_WINDOW
    # Output that passes the model's length pushes the prompt out, so it must be limited.
    slides: bool = False

    @property
    def cap_name(self) -> str:
        return CLIENTS_CAP if self.cap_is_clients_own else "the cap, which --cap sets"

    @property
    def sets_output(self) -> bool:
        """Whether the proxy looks after output limits. Otherwise they go on as they were sent."""
        asked = self.default_max_tokens or self.min_output
        return bool(self.slides or self.shapes or self.block_size or asked)
