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
FREE_EXPANSION_BYTES, MAX_EXPANSION = 1 << 20, 64
# The bound on a name or a role, which a server may repeat for each of many items.
MAX_LABEL = 1024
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
    # The server's own output limit for a request that gives none.
    default_output: int | None = None
    # Asked to cut a prompt to fit, the server leaves room for the whole output limit.
    cuts_for_output: bool = False
    # A sentence on how to make the server take so many tokens.
    advice: Callable[[int], str] | None = None
    # It generates again after the model's reasoning, with the whole output limit each time.
    generates_twice: bool = False


_ANY_WINDOW = Window(UNLIMITED)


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
    # A prompt that leaves less than this for the output is too long.
    min_output: int | None = None
    # How a refusal names the cap.
    cap_name: str = "the cap, which --cap sets"
    window: Window = _ANY_WINDOW
    # Output that passes the model's length pushes the prompt out, so it must be limited.
    slides: bool = False

    @property
    def sets_output(self) -> bool:
        asked = self.default_max_tokens or self.min_output
        return bool(self.slides or self.shapes or self.block_size or asked)
