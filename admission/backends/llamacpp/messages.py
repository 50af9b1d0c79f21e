"""A Messages request, as the chat that llama.cpp makes of it. No route renders that API."""

import json
from collections.abc import Iterator
from typing import Any

from admission.core.jsonbody import JsonObject


def as_chat(body: JsonObject) -> JsonObject:
    system = [{"role": "system", "content": _text(body["system"])}] if body.get("system") else []
    chat: JsonObject = {key: body[key] for key in ("model", "chat_template_kwargs") if key in body}
    if body.get("tools"):
        chat["tools"] = [_tool(tool) for tool in body["tools"]]
    return chat | {
        "messages": [*system, *(one for turn in body["messages"] for one in _turn(turn))]
    }


def _turn(turn: JsonObject) -> Iterator[JsonObject]:
    def of_type(kind: str) -> list[JsonObject]:
        return [block for block in turn["content"] if block.get("type") == kind]

    if not isinstance(turn.get("content"), list):
        yield from [turn] if "content" in turn else ()
        return
    shown = (block for block in turn["content"] if block.get("type") in ("text", "image"))
    said = {
        "content": [_part(block) for block in shown],
        "tool_calls": [_call(block) for block in of_type("tool_use")],
        "reasoning_content": "".join(one.get("thinking", "") for one in of_type("thinking")),
    }
    if any(said.values()):
        yield {"role": turn["role"], "content": ""} | {key: one for key, one in said.items() if one}
    for result in of_type("tool_result"):
        called = result.get("tool_use_id", "")
        yield {"role": "tool", "tool_call_id": called, "content": _text(result.get("content"))}


def _part(block: JsonObject) -> JsonObject:
    if block["type"] == "text":
        return block
    source = block["source"]
    url = (
        source.get("url")
        or f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    return "".join(one.get("text", "") for one in content if one.get("type") == "text")


def _call(block: JsonObject) -> JsonObject:
    function = {"name": block.get("name", ""), "arguments": json.dumps(block.get("input") or {})}
    return {"id": block.get("id", ""), "type": "function", "function": function}


def _tool(tool: JsonObject) -> JsonObject:
    function = {key: tool.get(key, "") for key in ("name", "description")}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema", {})}}
