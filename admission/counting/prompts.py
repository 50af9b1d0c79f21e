"""The forms that a prompt takes on its way to be counted."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from admission.core.jsonbody import JsonObject, leaves
from admission.counting.messages import as_chat

# The two routes on which vLLM counts a chat.
TOKENIZE = "/tokenize"
COUNT_TOKENS = "/v1/messages/count_tokens"

# Token ids for each text, with no special tokens added.
Encode = Callable[[Sequence[str]], Awaitable[list[list[int]]]]


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    add_special_tokens: bool


@dataclass(frozen=True, slots=True)
class TokenIds:
    length: int


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation, as the body (less `model`) of the vLLM route that counts it."""

    request: JsonObject
    route: str = TOKENIZE
    # Its past tool calls reach the template with `name` ahead of `arguments`; see callorder.py.
    names_first: bool = False
    # For the Messages API: the server leaves a later system turn where it stands (messages.py).
    keeps_system_turns: bool = False

    def for_tokenize(self) -> "Chat":
        """Give the same conversation as a request to /tokenize."""
        if self.route == TOKENIZE:
            return self
        return Chat(as_chat(self.request, keeps_system_turns=self.keeps_system_turns))


Prompt = Text | TokenIds | Chat


def characters(prompt: Prompt) -> int:
    """The characters that the client gave for a prompt, leaving out inline media."""
    if isinstance(prompt, Chat):
        texts = (leaf for leaf in leaves(prompt.request) if isinstance(leaf, str))
        return sum(len(text) for text in texts if not is_media(text))
    return len(prompt.text) if isinstance(prompt, Text) else 0


def is_media(text: str) -> bool:
    return text.startswith("data:") and ";base64," in text[:100]


def certain_text(prompt: Prompt) -> str:
    """Text that the prompt will hold, whatever a chat template makes of it."""
    if isinstance(prompt, Chat):
        request = prompt.request
        return "\n".join(_contents([request.get("system"), request["messages"]]))
    return prompt.text if isinstance(prompt, Text) else ""


def _contents(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        # Templates drop the reasoning of earlier turns.
        if text := value.rpartition("</think>")[2]:
            yield text
    elif isinstance(value, list):
        for item in value:
            yield from _contents(item)
    elif isinstance(value, dict):
        yield from _contents(value.get("content") or value.get("text"))
