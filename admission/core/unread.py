"""Text that a request holds and its prompt does not, and which of it may go unread."""

import re
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple

from admission.core.errors import Code, Refusal


class Place(StrEnum):
    """Where in a request a text stands."""

    SYSTEM = "system"
    DEVELOPER = "developer"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL_RESULTS = "tool_results"
    DOCUMENTS = "documents"
    IMAGES = "images"
    SUFFIX = "suffix"
    INSTRUCTION = "instruction"
    OTHER = "other"
    TOOLS = "tools"
    TOOL_CALLS = "tool_calls"
    SCHEMA = "schema"
    REASONING = "reasoning"
    NAME = "name"
    STATE = "state"
    QUESTIONS = "questions"


class Unread(NamedTuple):
    place: Place
    # Its path in the body, such as messages[2].
    path: str
    # It is false for a text that nobody will miss, such as the model's own past reasoning.
    is_loss: bool
    # What would get it read, where that is not the usual advice for its place.
    advice: str | None = None


_ADVICE = {
    Place.SYSTEM: "Put the text in a user message, or try one system message at the start",
    Place.DEVELOPER: "Put the text in a user message, or try the role `system`",
    Place.TOOL_RESULTS: "Use a model whose template prints tool results in the role `tool`",
    Place.IMAGES: "Use a model that can see images, and send each in this API's own form",
    Place.SUFFIX: "Use a model and a route that fill in the middle, or leave it out",
    Place.INSTRUCTION: "Put it in the query",
    Place.TOOLS: (
        "Use a model whose chat template shows tools. If yours shows all but this text, move it "
        "into the `description` of a tool of the type `function`"
    ),
    Place.TOOL_CALLS: "Use a model whose template prints every past tool call",
    Place.SCHEMA: (
        "A schema only constrains the form of the answer, so put the schema or its descriptions "
        "in a message too"
    ),
    Place.NAME: "Put each speaker's name in the message's `content`, in place of `name`",
}
_USUAL_ADVICE = "Put the text in the `content` of the last user message, as one string"
# A system message with such a path is at the start already.
_AT_THE_START = re.compile(r"system|instructions|(messages|input)\[0\]")


def places(unread: Sequence[Unread]) -> tuple[Place, ...]:
    return tuple(sorted({text.place for text in unread}))


def check_unread(unread: Sequence[Unread], allowed: Collection[Place]) -> None:
    """Raise if any unread text is a loss that no flag has accepted."""
    lost = [text for text in unread if text.is_loss and text.place not in allowed]
    if not lost:
        return
    first = lost[0]
    message = (
        f"This model or server never shows `{first.path}` to the model, so it would go unread."
    )
    others = len({text.path for text in lost}) - 1
    if others:
        message += f" The same goes for {others} more of the request's texts."
    # Naming every place saves a second restart of the proxy.
    lost_places = ",".join(dict.fromkeys(text.place for text in lost))
    message += f" {_advice_on(first)}."
    message += f" To accept the loss, start the proxy with --allow-unread {lost_places}."
    raise Refusal(Code.TRUNCATION_REFUSED, message, param=first.path)


def _advice_on(text: Unread) -> str:
    if text.advice:
        return text.advice
    if text.place is Place.SYSTEM and _AT_THE_START.match(text.path):
        return "Put the text in a user message"
    return _ADVICE.get(text.place, _USUAL_ADVICE)
