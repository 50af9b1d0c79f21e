"""Text that a request holds and its prompt does not, and which of it may go unread."""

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
    REASONING = "reasoning"
    NAME = "name"


class Unread(NamedTuple):
    place: Place
    # Its path in the body, such as messages[2].
    path: str


# Clients send these with every turn, whatever the model.
_ALWAYS_ADMITTED = (Place.TOOLS, Place.REASONING, Place.NAME)
_CURES = {
    Place.SYSTEM: "Put the text in one system message at the start, or in a user message",
    Place.DEVELOPER: "Send it in the role `system`",
    Place.TOOL_RESULTS: "Use a model whose template prints tool results in the role `tool`",
    Place.IMAGES: "Use a model that can see images, and send each in this API's own form",
    Place.SUFFIX: "Use a model and a route that fill in the middle, or leave it out",
    Place.INSTRUCTION: "Put it in the query",
}


def places(unread: Sequence[Unread]) -> tuple[Place, ...]:
    return tuple(sorted({one.place for one in unread}))


def check_unread(unread: Sequence[Unread], allowed: Collection[Place]) -> None:
    if not (lost := [one for one in unread if one.place not in (*_ALWAYS_ADMITTED, *allowed)]):
        return
    place, path = lost[0]
    others = len({one.path for one in lost}) - 1
    more = f" The same goes for {others} more of the request's texts." if others else ""
    cure = _CURES.get(place, "Put the text in the `content` of a user message, as one string")
    raise Refusal(
        Code.TRUNCATION_REFUSED,
        f"This model or server never shows `{path}` to the model, so it would go unread.{more} "
        f"{cure}. To accept the loss, start the proxy with --allow-unread {place}.",
        param=path,
    )
