"""What every server reads alike in the chat, Responses and Messages APIs."""

from dataclasses import replace

from admission.apis.reading import integer, objects
from admission.core.errors import uncountable
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk

_BOTH_LIMITS = ("max_tokens", "max_completion_tokens")


def chat_output(body: JsonObject) -> OutputAsk:
    newer, older = integer(body, "max_completion_tokens"), integer(body, "max_tokens")
    param, tokens = ("max_tokens", older) if newer is None else ("max_completion_tokens", newer)
    # Some servers read only the older field, so that one is always written.
    fields = _BOTH_LIMITS if "max_completion_tokens" in body else _BOTH_LIMITS[:1]
    return OutputAsk(param, tokens, floor=integer(body, "min_tokens") or 0, fields=fields)


def moved_to_max_tokens(older: OutputAsk, newer: OutputAsk) -> OutputAsk:
    """The limit for a server that ignores `max_completion_tokens`. Of the two, the lower holds."""
    if newer.tokens is None:
        return older
    if older.tokens is not None and older.tokens <= newer.tokens:
        return older
    return replace(newer, fields=("max_tokens", newer.param), misplaced=True)


def responses_input(body: JsonObject) -> list[JsonObject]:
    """The items of a request whose whole history is in it."""
    for field in "previous_response_id", "conversation":
        if body.get(field) is not None:
            raise uncountable(field, "the history is on the server; send it in `input`")
    if body.get("previous_input_messages"):
        raise uncountable("previous_input_messages", "send the history in `input`")
    given = body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [] if items == [] else objects(items, "input")
