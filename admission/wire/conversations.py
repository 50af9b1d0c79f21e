"""What every server reads alike in the chat, Responses and Messages APIs."""

from collections.abc import Collection, Sequence
from typing import Any

from admission.core.errors import dropped, uncountable
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk
from admission.wire.reading import integer, objects

_BOTH_LIMITS = ("max_tokens", "max_completion_tokens")


def chat_output(body: JsonObject) -> OutputAsk:
    newer, older = integer(body, "max_completion_tokens"), integer(body, "max_tokens")
    param, tokens = ("max_tokens", older) if newer is None else ("max_completion_tokens", newer)
    # Some servers read only the older field, so that one is always written.
    fields = _BOTH_LIMITS if "max_completion_tokens" in body else _BOTH_LIMITS[:1]
    return OutputAsk(param, tokens, floor=integer(body, "min_tokens") or 0, fields=fields)


def check_legacy_fields(body: JsonObject, turns: Sequence[JsonObject]) -> None:
    if body.get("functions"):
        raise dropped("functions", "it reads only the newer form", "Send them in `tools`.")
    for index, message in enumerate(turns):
        if message.get("function_call"):
            what = "it reads only the newer form of a call"
            raise dropped(f"messages[{index}].function_call", what, "Send it in `tool_calls`.")
        check_unread(message, index, ["refusal"])


def check_unread(message: JsonObject, index: int, unread: Sequence[str]) -> None:
    for field in filter(message.get, unread):
        what = "it does not read that field in a message of this role"
        raise dropped(f"messages[{index}].{field}", what, "Put the text in `content`.")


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


def check_blocks(body: JsonObject, reads: dict[str, Any]) -> None:
    """Refuse any block that the server does not read. `reads` has their types, by place."""
    _check_list(body.get("system"), "system", reads["system"], reads)
    for index, turn in enumerate(objects(body.get("messages"), "messages")):
        if isinstance(blocks := turn.get("content"), list):
            known = reads.get(str(turn.get("role")), reads["user"])
            _check_list(blocks, f"messages[{index}].content", known, reads)


def _check_list(blocks: Any, where: str, known: Collection[str], reads: dict[str, Any]) -> None:
    for index, block in enumerate(blocks if isinstance(blocks, list) else ()):
        kind = block.get("type") if isinstance(block, dict) else None
        if kind not in known:
            what = f"it does not read a block of type {str(kind)[:50]!r} there"
            raise dropped(f"{where}[{index}]", what, "Send its content as a `text` block.")
        if kind == "tool_result":
            inside = f"{where}[{index}].content"
            _check_list(block.get("content"), inside, reads["tool_result"], reads)
