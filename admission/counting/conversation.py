"""Prepare a chat request for a template as vLLM does, noting which features it uses.

Each feature is checked against /tokenize at start, and a request is counted locally only if all
of its features agreed.
"""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from admission.counting.prompts import Chat
from admission.jsonbody import JsonObject


class Feature(StrEnum):
    TEXT = "text"
    SPECIAL_TOKENS = "special_tokens"
    CHAT = "chat"
    CONTENT_PARTS = "content_parts"
    TOOLS = "tools"
    REASONING = "reasoning"
    THINKING_SWITCH = "thinking_switch"
    OPEN_TURN = "open_turn"
    # Depends on the server's flags or release in ways that no probe covers.
    OTHER = "other"


class Unsupported(Exception):
    """Only the server can render this request."""


@dataclass(slots=True)
class Conversation:
    messages: list[JsonObject]
    # Keyword arguments for the template.
    options: JsonObject
    add_special_tokens: bool
    features: set[Feature]


_SWITCHES = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "add_special_tokens": False,
}
_PROBED_KEYS = {"messages", "tools", "chat_template_kwargs", *_SWITCHES}
_PROBED_MESSAGE_KEYS = {
    "system": {"role", "content"},
    "user": {"role", "content"},
    "assistant": {"role", "content", "reasoning", "tool_calls"},
    "tool": {"role", "content", "tool_call_id"},
}
# vLLM strips a system line that starts so.
_BILLING_HEADER = "x-anthropic-billing-header"


def prepare(chat: Chat) -> Conversation:
    if chat.route != "/tokenize":
        raise Unsupported("only vLLM can render the Messages API")
    try:
        conversation = _prepare(chat.request)
    except (AttributeError, KeyError, TypeError):
        raise Unsupported("the messages or tools are not in a form that is known here") from None
    if chat.names_first:
        for call in (call for one in conversation.messages for call in one.get("tool_calls", ())):
            call["function"] = dict(reversed(call["function"].items()))
    return conversation


def _prepare(request: JsonObject) -> Conversation:
    features = {Feature.CHAT}
    messages = [_message(message, features) for message in request["messages"]]
    if len(request) == 1:
        return Conversation(messages, {"add_generation_prompt": True}, False, features)

    kwargs = request.get("chat_template_kwargs") or {}
    if request.get("chat_template") or "chat_template" in kwargs:
        raise Unsupported("it brings its own chat template")
    switches = {name: request.get(name, default) for name, default in _SWITCHES.items()}
    if not all(isinstance(value, bool) for value in switches.values()):
        raise Unsupported("a switch is not true or false")
    add_special_tokens = switches.pop("add_special_tokens")
    options = {name: value for name, value in kwargs.items() if value not in (None, "auto")}
    if request.get("tools"):
        options.setdefault("tools", [_tool(tool, features) for tool in request["tools"]])
    used = {
        Feature.SPECIAL_TOKENS: add_special_tokens,
        Feature.OPEN_TURN: switches["continue_final_message"]
        or not switches["add_generation_prompt"],
        Feature.THINKING_SWITCH: kwargs,
        Feature.TOOLS: request.get("tools"),
        Feature.OTHER: request.keys() - _PROBED_KEYS or kwargs.keys() - {"enable_thinking"},
    }
    features.update(feature for feature, present in used.items() if present)
    return Conversation(messages, options | switches, add_special_tokens, features)


def _message(message: JsonObject, features: set[Feature]) -> JsonObject:
    role, content = message["role"], _text(message.get("content"), features)
    given = {key for key, value in message.items() if value is not None}
    if not given <= _PROBED_MESSAGE_KEYS.get(role, set()) or content.startswith(_BILLING_HEADER):
        features.add(Feature.OTHER)
    prepared = {"role": "system" if role == "developer" else role, "content": content}
    if message.get("tool_calls"):
        features.add(Feature.TOOLS)
        prepared["tool_calls"] = [_tool_call(call, features) for call in message["tool_calls"]]
    if "reasoning" in given:
        features.add(Feature.REASONING)
        prepared["reasoning"] = prepared["reasoning_content"] = message["reasoning"]
    if role == "tool":
        features.add(Feature.TOOLS)
    return prepared | {key: message[key] for key in ("tool_call_id", "name") if key in given}


def _text(content: Any, features: set[Feature]) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    features.add(Feature.CONTENT_PARTS)
    if any(part["type"] != "text" for part in content):
        raise Unsupported("it has content other than text")
    if any(len(part) > 2 or part["text"].startswith(_BILLING_HEADER) for part in content):
        features.add(Feature.OTHER)
    return "\n".join(part["text"] for part in content if part["text"])


def _tool(tool: JsonObject, features: set[Feature]) -> JsonObject:
    """Templates print tools as JSON, so the keys take the order and the nulls of vLLM's models."""
    given = tool["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    plain = given.keys() <= {*function, "strict"} and isinstance(function.get("strict", True), bool)
    if not plain or tool.keys() - {"type", "function"}:
        features.add(Feature.OTHER)
    return {"type": "function", "function": function}


def _tool_call(call: JsonObject, features: set[Feature]) -> JsonObject:
    function = call["function"]
    try:
        arguments = json.loads(function["arguments"])
    except (ValueError, RecursionError):
        arguments = None
    expected_keys = call.keys() == {"id", "type", "function"} and len(function) == 2
    if not (expected_keys and isinstance(arguments, dict)):
        features.add(Feature.OTHER)
    parsed = {
        "arguments": arguments if isinstance(arguments, dict) else {},
        "name": function["name"],
    }
    return {"id": call.get("id"), "function": parsed, "type": "function"}
