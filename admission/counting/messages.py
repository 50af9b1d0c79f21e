"""Restate a Messages request as the chat that vLLM makes of it."""

import json
from collections.abc import Iterator
from typing import Any

from admission.apis.texts import BILLING_HEADER
from admission.core.jsonbody import JsonObject

_TOOL_FIELDS = ("name", "description", "strict", "defer_loading")


def as_chat(request: JsonObject, *, keeps_system_turns: bool = False) -> JsonObject:
    """Restate a request for /tokenize.

    vLLM leaves a system turn where it stands if the template takes one there. Otherwise it adds the
    turn's text to the first system message.
    """
    messages = []
    if system := _first_system_message(request, with_later_turns=not keeps_system_turns):
        messages.append({"role": "system", "content": system})
    for turn in request["messages"]:
        if turn["role"] == "system":
            text = "".join(_system_texts(turn["content"]))
            if text and keeps_system_turns:
                messages.append({"role": "system", "content": text})
        elif isinstance(turn["content"], str):
            messages.append({"role": turn["role"], "content": turn["content"]})
        else:
            messages += _messages(turn["role"], turn["content"])
    chat: JsonObject = {"messages": messages}
    if tools := _tools_in_the_end(request):
        chat["tools"] = [_tool(tool) for tool in tools]
    if request.get("chat_template_kwargs"):
        chat["chat_template_kwargs"] = request["chat_template_kwargs"]
    if (request.get("thinking") or {}).get("type") == "disabled":
        chat["reasoning_effort"] = "none"
    elif effort := (request.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def _tools_in_the_end(request: JsonObject) -> list[JsonObject]:
    """Give the tools that are left once each `tool_addition` and `tool_removal` has been obeyed."""
    blocks = [block for turn in request["messages"] for block in _as_blocks(turn["content"])]
    changes = [block for block in blocks if block["type"] in ("tool_addition", "tool_removal")]
    if not changes:
        return request.get("tools") or []
    tools = {tool["name"]: tool for tool in request.get("tools") or ()}
    removed = set()
    for block in changes:
        definition = block["tool"].get("definition")
        name = (definition or block["tool"])["name"]
        if block["type"] == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
            tools[name] = definition or tools[name] | {"defer_loading": None}
    return [tool for name, tool in tools.items() if name not in removed]


def _first_system_message(request: JsonObject, *, with_later_turns: bool) -> str:
    system = request.get("system")
    # A string is kept whole here. The chat route may yet strip its first line.
    texts = [system] if isinstance(system, str) else _system_texts(system)
    for turn in request["messages"]:
        if turn["role"] == "system" and with_later_turns:
            texts += _system_texts(turn["content"])
    return "".join(texts)


def _system_texts(content: Any) -> list[str]:
    texts = [block.get("text") or "" for block in _as_blocks(content) if block["type"] == "text"]
    return [text for text in texts if not text.startswith(BILLING_HEADER)]


def _as_blocks(content: Any) -> list[JsonObject]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content or []


def _messages(role: str, blocks: list[JsonObject]) -> Iterator[JsonObject]:
    """Give one message for each tool result in a turn, and then one for its own content."""
    message: JsonObject = {"role": role}
    parts = []
    for block in blocks:
        kind = block["type"]
        if kind == "text" and block.get("text"):
            parts.append({"type": "text", "text": block["text"]})
        elif kind == "image" and block.get("source"):
            parts.append(_image(block["source"]))
        elif kind == "thinking" and block.get("thinking") is not None:
            message["reasoning"] = message.get("reasoning", "") + block["thinking"]
        elif kind == "tool_use":
            message.setdefault("tool_calls", []).append(_call(block))
        elif kind == "tool_result" and role == "user":
            yield from _result(block)
        elif kind == "tool_result":
            parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
    if parts:
        message["content"] = parts
    if "content" in message or role != "user":
        yield message


def _call(block: JsonObject) -> JsonObject:
    function = {"name": block.get("name") or "", "arguments": json.dumps(block.get("input") or {})}
    return {"id": block.get("id") or "call", "type": "function", "function": function}


def _result(block: JsonObject) -> Iterator[JsonObject]:
    """Give a tool's result as a message, and any images in it as a user's message after that."""
    tool_names = []
    texts = []
    images = []
    for item in _as_blocks(block.get("content") or ""):
        if item.get("type") == "text":
            texts.append(item.get("text", ""))
        elif item.get("type") == "tool_reference":
            # It is rendered by its name, where the template takes only text.
            tool_names.append(item.get("tool_name") or item.get("name") or "")
        elif item.get("type") == "image":
            images.append(_image(item.get("source", {})))
    call_id = block.get("tool_use_id") or ""
    yield {"role": "tool", "tool_call_id": call_id, "content": "\n".join(tool_names + texts)}
    if images:
        yield {"role": "user", "content": images}


def _image(source: JsonObject) -> JsonObject:
    if source.get("type") == "url":
        url = source.get("url", "")
    else:
        url = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tool(tool: JsonObject) -> JsonObject:
    function = {name: tool[name] for name in _TOOL_FIELDS if tool.get(name) is not None}
    schema = tool["input_schema"]
    function["parameters"] = schema if "type" in schema else {**schema, "type": "object"}
    return {"type": "function", "function": function}
