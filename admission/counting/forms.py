"""The form of a chat: all that a server may act on before its template, and none of the words.

Two chats have the same form if they have the same fields, the same kinds of message, and the same
roles next to each other. The number of turns is no part of it, so a history that grows keeps its
form. A server and this process that render one chat alike will render its whole form alike.
"""

import json
from collections.abc import Hashable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from admission.apis.fields import is_sampling
from admission.apis.texts import BILLING_HEADER
from admission.core.jsonbody import JsonObject
from admission.counting.prompts import TOKENIZE, Chat

# A server chooses what to do by the value under these keys.
_CHOOSING_KEYS = {"role", "type", "effort", "reasoning_effort"}
# A server hands what is under these to the template as it came, whatever is inside.
_OPAQUE_KEYS = {"parameters", "schema", "input"}
# Only the strings under these keys are ever long. A call's arguments must stay valid JSON.
_LONG_KEYS = {"content", "text", "thinking", "reasoning", "description", "system"}
_KEPT_AT_EACH_END = 100

_SWITCHES_OF_A_PLAIN_CHAT = {"add_generation_prompt": True, "continue_final_message": False}
# SDKs send these back with the history, and no server hands them to a template.
_SDK_KEYS = {"annotations", "cache_control", "provider_specific_fields", "parsed"}


def form_of(chat: Chat) -> int:
    """Give a number that is the same for all chats of one form."""
    roles = [_role_of(message) for message in chat.request["messages"]]
    neighbours = frozenset(pairwise(["start", *roles, "end"]))
    return hash((chat.route, chat.keeps_system_turns, neighbours, _form(chat.request, "")))


def form_of_request(body: JsonObject) -> int:
    """Give the same for a client's own request, in the chat, Responses or Messages API."""
    turns = body.get("messages", body.get("input"))
    roles = [_role_of(turn) for turn in turns] if isinstance(turns, list) else []
    neighbours = frozenset(pairwise(["start", *roles, "end"]))
    fields = {name: value for name, value in body.items() if not is_sampling(name)}
    return hash((str(body.get("model")), neighbours, _form(fields, "")))


def _role_of(turn: Any) -> str:
    """Give a message's role, or the type of an item that has none."""
    if not isinstance(turn, dict):
        return ""
    return str(turn.get("role") or turn.get("type"))


def _form(value: Any, key: str) -> Hashable:
    if isinstance(value, str):
        return _form_of_string(value, key)
    if isinstance(value, dict):
        if key in _OPAQUE_KEYS:
            return "object", bool(value)
        if key == "input_schema":
            return "schema", "type" in value  # vLLM adds a type that is missing
        return tuple([(name, _form(item, name)) for name, item in value.items()])
    if isinstance(value, list):
        has_several = len(value) > 1
        return has_several, frozenset([_form(item, key) for item in value])
    if value is None or isinstance(value, bool):
        return value
    return "number"


def _form_of_string(text: str, key: str) -> Hashable:
    if key in _CHOOSING_KEYS or text in ("", "auto"):
        return "value", text
    if key == "arguments":
        return "arguments", _is_json_object(text)
    # A server's template may trim a text where the tokenizer's own does not.
    has_outer_space = text[0].isspace() or text[-1].isspace()
    return "text", has_outer_space, text.startswith(BILLING_HEADER)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def shortened(chat: Chat) -> Chat:
    """Give a chat of the same form, with the middle of each long text left out."""
    return replace(chat, request=_shortened(chat.request, ""), names_first=False)


def _shortened(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _shortened(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item, key) for item in value]
    if isinstance(value, str) and key in _LONG_KEYS and len(value) > 2 * _KEPT_AT_EACH_END:
        return value[:_KEPT_AT_EACH_END] + value[-_KEPT_AT_EACH_END:]
    return value


def is_plain(chat: Chat) -> bool:
    """Whether it has only roles and texts, which every server renders as the template says."""
    if chat.route != TOKENIZE:
        return False
    for key, value in chat.request.items():
        is_usual_switch = _SWITCHES_OF_A_PLAIN_CHAT.get(key) is value
        if key not in ("messages", "add_special_tokens") and not is_usual_switch:
            return False
    return all(_is_plain_message(message) for message in chat.request["messages"])


def _is_plain_message(message: JsonObject) -> bool:
    keys = {key for key, value in message.items() if value is not None} - _SDK_KEYS
    content = message.get("content") or ""
    if not keys <= {"role", "content"} or not isinstance(content, str):
        return False
    if message["role"] == "system":
        return not content.startswith(BILLING_HEADER)
    return message["role"] in ("user", "assistant")
