"""Prepare a chat for its template in this process, as vLLM does in its own.

Nothing here is taken on trust: each form of chat is compared with the server first (see trust.py).
"""

import json
from dataclasses import dataclass
from typing import Any

from admission.core.jsonbody import JsonObject
from admission.counting.prompts import Chat
from admission.counting.switches import TOKENIZER_SWITCHES

_DEFAULT_SWITCHES = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "add_special_tokens": False,
}


class Unsupported(Exception):
    """Only the server can render this request."""


@dataclass(frozen=True)
class Style:
    """What vLLM works out from the template's source, and changes in a chat to suit it."""

    knows_developer: bool = False
    # The template loops over each message's parts, so it is given a list and not one text.
    takes_parts: bool = False


@dataclass(slots=True)
class Conversation:
    """The arguments of a chat template."""

    messages: list[JsonObject]
    options: JsonObject
    add_special_tokens: bool


def prepare(chat: Chat, style: Style) -> Conversation:
    """Give what vLLM would hand to the template. It raises Unsupported if that is not known."""
    try:
        conversation = _prepare(chat.for_tokenize().request, style)
    except (AttributeError, KeyError, TypeError):
        raise Unsupported("the messages or tools are not in a form that is known here") from None
    if chat.names_first:
        for message in conversation.messages:
            for call in message.get("tool_calls", ()):
                call["function"] = dict(reversed(call["function"].items()))
    return conversation


def with_effort_as_argument(request: JsonObject) -> JsonObject:
    """Repeat the documents and the effort as template arguments, as the chat route does."""
    repeated = {key: request[key] for key in ("documents", "reasoning_effort") if key in request}
    if not repeated:
        return request
    arguments = request.get("chat_template_kwargs", {}) | repeated
    if "reasoning_effort" in request:
        arguments.setdefault("enable_thinking", request["reasoning_effort"] != "none")
    return {**request, "chat_template_kwargs": arguments}


def _prepare(request: JsonObject, style: Style) -> Conversation:
    messages = [_message(message, style) for message in request["messages"]]
    has_developer = any(message["role"] == "developer" for message in messages)
    if has_developer and not style.knows_developer:
        messages = _without_developer(messages)

    arguments = with_effort_as_argument(request).get("chat_template_kwargs") or {}
    if request.get("chat_template") or "chat_template" in arguments:
        raise Unsupported("it brings its own chat template")
    options = {
        name: value
        for name, value in arguments.items()
        if value not in (None, "auto") and name not in TOKENIZER_SWITCHES
    }
    if request.get("tools"):
        options.setdefault("tools", [_tool(tool) for tool in request["tools"]])

    switches = {name: request.get(name, default) for name, default in _DEFAULT_SWITCHES.items()}
    if not all(isinstance(value, bool) for value in switches.values()):
        raise Unsupported("a switch is not true or false")
    add_special_tokens = switches.pop("add_special_tokens")
    return Conversation(messages, options | switches, add_special_tokens)


def _message(message: JsonObject, style: Style) -> JsonObject:
    role = message["role"]
    prepared = {"role": role, "content": _content(_texts(message.get("content")), role, style)}
    if role == "assistant":
        if message.get("tool_calls"):
            prepared["tool_calls"] = [_tool_call(call) for call in message["tool_calls"]]
        if message.get("reasoning") is not None:
            prepared["reasoning"] = message["reasoning"]
            prepared["reasoning_content"] = message["reasoning"]
    for key in "tool_call_id", "name":
        if message.get(key) is not None:
            prepared[key] = message[key]
    return prepared


def _texts(content: Any) -> list[str]:
    if content is None:
        return []
    if isinstance(content, str):
        return [content]
    for part in content:
        if part["type"] != "text" or not isinstance(part["text"], str):
            raise Unsupported("it has content other than text")
    return [part["text"] for part in content]


def _content(texts: list[str], role: str, style: Style) -> Any:
    if not style.takes_parts:
        return "\n".join(text for text in texts if text)
    if role == "tool":
        return "\n".join(texts)
    return [{"type": "text", "text": text} for text in texts]


def _without_developer(messages: list[JsonObject]) -> list[JsonObject]:
    """vLLM makes system turns of developer turns, and then gathers them all into the first."""
    turns = []
    for message in messages:
        if message["role"] == "developer":
            message = {**message, "role": "system"}
        turns.append(message)
    if not any(turn["role"] == "system" for turn in turns[1:]):
        return turns
    texts = [_as_one_text(turn["content"]) for turn in turns if turn["role"] == "system"]
    system = {"role": "system", "content": "\n\n".join(text for text in texts if text)}
    return [system, *(turn for turn in turns if turn["role"] != "system")]


def _as_one_text(content: str | list[JsonObject]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content)


def _tool(tool: JsonObject) -> JsonObject:
    """Templates print tools as JSON, so the keys take the order and the nulls of vLLM's models."""
    original = tool["function"]
    function = {key: original.get(key) for key in ("name", "description", "parameters")}
    if original.get("strict") is not None:
        function["strict"] = original["strict"]
    return {"type": "function", "function": function}


def _tool_call(call: JsonObject) -> JsonObject:
    """vLLM puts the keys that it knows first, and keeps any others."""
    original = call["function"]
    function = {"arguments": None, "name": original["name"], **original}
    function["arguments"] = _parsed_arguments(original["arguments"])
    prepared = {"id": None, "function": None, "type": "function", **call}
    prepared["function"] = function
    return prepared


def _parsed_arguments(arguments: str) -> JsonObject:
    """Arguments that are no JSON object reach the template as an empty one."""
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}
