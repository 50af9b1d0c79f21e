"""Prepare a chat request for a template as vLLM does, noting which features it uses.

Each feature is checked against the server at start, and a request is counted locally only if all
of its features agreed.
"""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from admission.apis.texts import BILLING_HEADER
from admission.core.jsonbody import JsonObject
from admission.counting.messages import as_chat
from admission.counting.prompts import Chat
from admission.counting.switches import TOKENIZER_SWITCHES


class Feature(StrEnum):
    TEXT = "text"
    SPECIAL_TOKENS = "special_tokens"
    CHAT = "chat"
    CONTENT_PARTS = "content_parts"
    TOOLS = "tools"
    REASONING = "reasoning"
    THINKING_SWITCH = "thinking_switch"
    OPEN_TURN = "open_turn"
    NAMES = "names"
    # Fields that SDKs send back with the history, such as `annotations` and `cache_control`.
    SDK_FIELDS = "sdk_fields"
    CACHED_TOOLS = "cached_tools"
    EMPTY_ARGUMENTS = "empty_arguments"
    DEVELOPER_ROLE = "developer_role"
    RESPONSE_FORMAT = "response_format"
    REASONING_EFFORT = "reasoning_effort"
    MESSAGES = "messages"
    MESSAGES_THINKING = "messages_thinking"
    MESSAGES_SYSTEM_TURNS = "messages_system_turns"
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


@dataclass(frozen=True)
class Style:
    """What vLLM works out from the template's source, and changes in a chat to suit it."""

    knows_developer: bool = False
    # The template loops over each message's parts, so it is given a list and not one text.
    takes_parts: bool = False


EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "add_special_tokens": False,
}
_PROBED_KEYS = {"messages", "tools", "chat_template_kwargs", *_SWITCHES}
_PROBED_KEYS |= {"reasoning_effort", "response_format"}
_PLAIN_MESSAGE_KEYS = {
    "system": {"role", "content"},
    "developer": {"role", "content"},
    "user": {"role", "content"},
    "assistant": {"role", "content", "reasoning", "tool_calls"},
    "tool": {"role", "content", "tool_call_id"},
}
_SDK_MESSAGE_KEYS = {"annotations", "cache_control", "provider_specific_fields", "parsed"}
_MESSAGES_BLOCKS = {"text", "thinking", "redacted_thinking", "tool_use", "tool_result"}


def with_effort_as_argument(request: JsonObject) -> JsonObject:
    """Repeat two fields as template arguments, as the chat route does."""
    repeated = {key: request[key] for key in ("documents", "reasoning_effort") if key in request}
    if not repeated:
        return request
    kwargs = request.get("chat_template_kwargs", {}) | repeated
    if "reasoning_effort" in request:
        kwargs.setdefault("enable_thinking", request["reasoning_effort"] != "none")
    return {**request, "chat_template_kwargs": kwargs}


def prepare(chat: Chat, style: Style) -> Conversation:
    try:
        if chat.route == "/tokenize":
            conversation = _prepare(chat.request, style)
        else:
            conversation = _prepare(as_chat(chat.request), style)
            conversation.features |= _features_of_messages(chat.request)
    except (AttributeError, KeyError, TypeError):
        raise Unsupported("the messages or tools are not in a form that is known here") from None
    if chat.names_first:
        for call in (call for one in conversation.messages for call in one.get("tool_calls", ())):
            call["function"] = dict(reversed(call["function"].items()))
    return conversation


def _features_of_messages(request: JsonObject) -> set[Feature]:
    turns, output = request["messages"], request.get("output_config") or {}
    blocks = [one for turn in turns if isinstance(turn["content"], list) for one in turn["content"]]
    results = [one["content"] for one in blocks if isinstance(one.get("content"), list)]
    used = {
        Feature.MESSAGES: True,
        Feature.MESSAGES_THINKING: request.get("thinking") or output.get("effort"),
        Feature.MESSAGES_SYSTEM_TURNS: any(turn["role"] == "system" for turn in turns),
        Feature.RESPONSE_FORMAT: output.get("format"),
        Feature.OTHER: (request.get("tool_choice") or {}).get("type") not in (None, "auto")
        or (request.get("thinking") or {}).get("type") == "between_tools"
        or any(
            turn["content"] == [] or not isinstance(turn["content"], str | list) for turn in turns
        )
        or any(block["type"] not in _MESSAGES_BLOCKS for block in blocks)
        or any(item.get("type") != "text" for result in results for item in result),
    }
    return {feature for feature, present in used.items() if present}


def _prepare(request: JsonObject, style: Style) -> Conversation:
    features = {Feature.CHAT}
    messages = [_message(message, style, features) for message in request["messages"]]
    if Feature.DEVELOPER_ROLE in features and not style.knows_developer:
        messages = _without_developer(messages)

    given = request.get("chat_template_kwargs") or {}
    if request.get("chat_template") or "chat_template" in given:
        raise Unsupported("it brings its own chat template")
    switches = {name: request.get(name, default) for name, default in _SWITCHES.items()}
    if not all(isinstance(value, bool) for value in switches.values()):
        raise Unsupported("a switch is not true or false")
    add_special_tokens = switches.pop("add_special_tokens")
    options = {
        name: value
        for name, value in with_effort_as_argument(request).get("chat_template_kwargs", {}).items()
        if value not in (None, "auto") and name not in TOKENIZER_SWITCHES
    }
    if request.get("tools"):
        options.setdefault("tools", [_tool(tool, features) for tool in request["tools"]])
    used = {
        Feature.SPECIAL_TOKENS: add_special_tokens,
        Feature.OPEN_TURN: switches["continue_final_message"]
        or not switches["add_generation_prompt"],
        Feature.THINKING_SWITCH: given,
        Feature.TOOLS: request.get("tools"),
        Feature.RESPONSE_FORMAT: "response_format" in request,
        Feature.REASONING_EFFORT: "reasoning_effort" in request,
        Feature.OTHER: request.keys() - _PROBED_KEYS
        or given.keys() - {"enable_thinking"}
        or request.get("reasoning_effort", "none") not in EFFORTS,
    }
    features.update(feature for feature, present in used.items() if present)
    return Conversation(messages, options | switches, add_special_tokens, features)


def _message(message: JsonObject, style: Style, features: set[Feature]) -> JsonObject:
    role = message["role"]
    texts = _texts(message.get("content"), features)
    if role == "system" and any(text.startswith(BILLING_HEADER) for text in texts):
        features.add(Feature.OTHER)
    prepared = {"role": role, "content": _content(texts, role, style)}
    given = {key for key, value in message.items() if value is not None}
    if len(given) < len(message) or given & _SDK_MESSAGE_KEYS:
        features.add(Feature.SDK_FIELDS)
    if not given - _SDK_MESSAGE_KEYS - {"name"} <= _PLAIN_MESSAGE_KEYS.get(role, set()):
        features.add(Feature.OTHER)
    if role == "assistant" and message.get("tool_calls"):
        features.add(Feature.TOOLS)
        prepared["tool_calls"] = [_tool_call(call, features) for call in message["tool_calls"]]
    if role == "assistant" and "reasoning" in given:
        features.add(Feature.REASONING)
        prepared["reasoning"] = prepared["reasoning_content"] = message["reasoning"]
    if role in ("tool", "developer"):
        features.add(Feature.TOOLS if role == "tool" else Feature.DEVELOPER_ROLE)
    if "name" in given:
        features.add(Feature.NAMES if isinstance(message["name"], str) else Feature.OTHER)
    return prepared | {key: message[key] for key in ("tool_call_id", "name") if key in given}


def _texts(content: Any, features: set[Feature]) -> list[str]:
    if content is None or isinstance(content, str):
        return [] if content is None else [content]
    features.add(Feature.CONTENT_PARTS)
    for part in content:
        if part["type"] != "text" or not isinstance(part["text"], str):
            raise Unsupported("it has content other than text")
        if len(part) > 2:
            known = part.keys() <= {"type", "text", "cache_control"}
            features.add(Feature.SDK_FIELDS if known else Feature.OTHER)
    return [part["text"] for part in content]


def _content(texts: list[str], role: str, style: Style) -> Any:
    if not style.takes_parts:
        return "\n".join(filter(None, texts))
    return "\n".join(texts) if role == "tool" else [{"type": "text", "text": one} for one in texts]


def _without_developer(messages: list[JsonObject]) -> list[JsonObject]:
    """vLLM makes system turns of them, and then gathers all system turns into the first."""
    turns = [{**one, "role": "system"} if one["role"] == "developer" else one for one in messages]
    if not any(turn["role"] == "system" for turn in turns[1:]):
        return turns
    contents = (turn["content"] for turn in turns if turn["role"] == "system")
    texts = (
        one if isinstance(one, str) else "\n".join(part["text"] for part in one) for one in contents
    )
    system = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [system, *(turn for turn in turns if turn["role"] != "system")]


def _tool(tool: JsonObject, features: set[Feature]) -> JsonObject:
    """Templates print tools as JSON, so the keys take the order and the nulls of vLLM's models."""
    given = tool["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    plain = given.keys() <= {*function, "strict"} and isinstance(function.get("strict", True), bool)
    if not plain or tool.keys() - {"type", "function", "cache_control"}:
        features.add(Feature.OTHER)
    if "cache_control" in tool:
        features.add(Feature.CACHED_TOOLS)
    return {"type": "function", "function": function}


def _tool_call(call: JsonObject, features: set[Feature]) -> JsonObject:
    function = call["function"]
    if empty := function["arguments"] == "":
        features.add(Feature.EMPTY_ARGUMENTS)
    try:
        arguments = {} if empty else json.loads(function["arguments"])
    except (ValueError, RecursionError):
        arguments = None
    if len(call) > 3 or len(function) > 2:
        features.add(Feature.SDK_FIELDS)
    expected_keys = call.keys() - {"index"} == {"id", "type", "function"}
    expected_keys &= function.keys() <= {"name", "arguments", "parsed_arguments"}
    if not (expected_keys and isinstance(arguments, dict)):
        features.add(Feature.OTHER)
    # vLLM puts the keys that it knows first, and keeps any others.
    parsed = {"arguments": None, "name": function["name"], **function}
    parsed["arguments"] = arguments if isinstance(arguments, dict) else {}
    return {"id": None, "function": None, "type": "function", **call} | {"function": parsed}
