"""Restate a Messages request as the chat that vLLM makes of it."""

import json
from collections.abc import Iterator
from typing import Any

from admission.apis.texts import BILLING_HEADER
from admission.core.jsonbody import JsonObject

_TOOL_FIELDS = ("name", "description", "strict", "defer_loading")


def as_chat(request: JsonObject) -> JsonObject:
    """System turns are merged into the first, as they are unless vLLM has --chat-template."""
    turns = request["messages"]
    inline = [turn["content"] for turn in turns if turn["role"] == "system"]
    given = request.get("system")
    # A string is kept whole here. The chat route may yet strip its first line.
    opening = [given] if isinstance(given, str) else _system(given)
    system = "".join([*opening, *(text for one in inline for text in _system(one))])
    messages = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        if turn["role"] != "system":
            messages += _messages(turn)
    chat: JsonObject = {"messages": messages}
    if request.get("tools"):
        chat["tools"] = [_tool(tool) for tool in request["tools"]]
    if request.get("chat_template_kwargs"):
        chat["chat_template_kwargs"] = request["chat_template_kwargs"]
    if (request.get("thinking") or {}).get("type") == "disabled":
        chat["reasoning_effort"] = "none"
    elif effort := (request.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def _system(content: Any) -> Iterator[str]:
    blocks = [{"text": content}] if isinstance(content, str) else content or ()
    texts = (block.get("text") or "" for block in blocks)
    return (text for text in texts if not text.startswith(BILLING_HEADER))


def _messages(turn: JsonObject) -> Iterator[JsonObject]:
    role, given = turn["role"], turn["content"]
    blocks = [] if isinstance(given, str) else given
    message = {"role": role, "content": given} if isinstance(given, str) else {"role": role}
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
    content = block.get("content") or ""
    items: list[JsonObject] = (
        [{"type": "text", "text": content}] if isinstance(content, str) else content
    )
    texts = [item.get("text", "") for item in items if item.get("type") == "text"]
    # A reference to a tool is rendered by its name, where the template takes only text.
    texts[:0] = [
        item.get("tool_name") or item.get("name") or ""
        for item in items
        if item.get("type") == "tool_reference"
    ]
    called = block.get("tool_use_id") or ""
    yield {"role": "tool", "tool_call_id": called, "content": "\n".join(texts)}
    if images := [_image(item.get("source", {})) for item in items if item.get("type") == "image"]:
        yield {"role": "user", "content": images}


def _image(source: JsonObject) -> JsonObject:
    inline = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    url = source.get("url", "") if source.get("type") == "url" else inline
    return {"type": "image_url", "image_url": {"url": url}}


def _tool(tool: JsonObject) -> JsonObject:
    function = {name: tool[name] for name in _TOOL_FIELDS if tool.get(name) is not None}
    schema = tool["input_schema"]
    function["parameters"] = schema if "type" in schema else {**schema, "type": "object"}
    return {"type": "function", "function": function}
