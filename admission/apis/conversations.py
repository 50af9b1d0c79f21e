"""What every server reads alike in the chat, Responses and Messages APIs."""

from dataclasses import replace

from admission.apis.reading import integer, objects
from admission.core.errors import uncountable
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk


def chat_output(body: JsonObject) -> OutputAsk:
    """Read a chat's output limit, which has an older name and a newer one that wins."""
    newer = integer(body, "max_completion_tokens")
    older = integer(body, "max_tokens")
    # Some servers read only the older field, so that one is always written.
    fields: tuple[str, ...] = ("max_tokens",)
    if "max_completion_tokens" in body:
        fields += ("max_completion_tokens",)
    floor = integer(body, "min_tokens") or 0
    if newer is None:
        return OutputAsk("max_tokens", older, floor=floor, fields=fields)
    return OutputAsk("max_completion_tokens", newer, floor=floor, fields=fields)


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
    items = body.get("input")
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if items in ([], {}):  # vLLM takes either for no items
        return []
    items = objects(items, "input")
    if any(item.get("type") == "item_reference" for item in items):
        why = (
            "an `item_reference` stands for an item that is on the server; send the items "
            "themselves, as clients do with `store: false`"
        )
        raise uncountable("input", why)
    return items
