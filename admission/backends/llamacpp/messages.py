"""A Messages request, as the chat that llama.cpp makes of it. No route renders that API."""

import json
from typing import Any

from admission.core.jsonbody import JsonObject


def as_chat(body: JsonObject, *, is_later_build: bool = False) -> JsonObject:
    """Restate a request for /apply-template.

    A later build, which has the `input_tokens` routes, passes on more of the request.
    """
    chat: JsonObject = {key: body[key] for key in ("model", "chat_template_kwargs") if key in body}
    if body.get("tools"):
        chat["tools"] = [_tool(tool) for tool in body["tools"]]
    messages = []
    if body.get("system"):
        messages.append({"role": "system", "content": _text(body["system"])})
    for turn in body["messages"]:
        messages += _messages(turn, is_later_build)
    effort = (body.get("output_config") or {}).get("effort")
    if effort and is_later_build:
        chat["reasoning_effort"] = effort
    chat["messages"] = messages
    return chat


def _messages(turn: JsonObject, is_later_build: bool) -> list[JsonObject]:
    """Give one message for a turn's own content, and one for each tool result in it."""
    if "content" not in turn:
        return []
    if not isinstance(turn["content"], list):
        return [turn]
    own: JsonObject = {}
    results = []
    for block in turn["content"]:
        match block.get("type"):
            case "text":
                own.setdefault("content", []).append(block)
            case "image" if _is_read(block):
                own.setdefault("content", []).append(_image(block["source"]))
            case "tool_use":
                own.setdefault("tool_calls", []).append(_call(block))
            case "thinking" if block.get("thinking"):
                own["reasoning_content"] = own.get("reasoning_content", "") + block["thinking"]
            case "tool_result":
                results.append(_result(block, keeps_parts=is_later_build))
    if not own:
        return results
    return [{"role": turn["role"], "content": "", **own}, *results]


def _is_read(image: JsonObject) -> bool:
    return image["source"].get("type") in ("base64", "url")


def _image(source: JsonObject) -> JsonObject:
    url = source.get("url")
    if not url:
        url = f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return ""
    return "".join(block.get("text", "") for block in content if block.get("type") == "text")


def _call(block: JsonObject) -> JsonObject:
    function = {"name": block.get("name", ""), "arguments": json.dumps(block.get("input") or {})}
    return {"id": block.get("id", ""), "type": "function", "function": function}


def _result(block: JsonObject, *, keeps_parts: bool) -> JsonObject:
    content = block.get("content")
    message = {"role": "tool", "tool_call_id": block.get("tool_use_id", "")}
    if not (keeps_parts and isinstance(content, list)):
        return message | {"content": _text(content)}
    parts = []
    for item in content:
        match item.get("type"):
            case "text":
                parts.append({"type": "text", "text": item.get("text", "")})
            case "image" if _is_read(item):
                parts.append(_image(item["source"]))
            case "tool_reference":
                parts.append({"type": "tool_reference", "name": item.get("tool_name", "")})
    is_only_text = all(part["type"] == "text" for part in parts)
    return message | {"content": _text(content) if is_only_text else parts}


def _tool(tool: JsonObject) -> JsonObject:
    function = {
        "name": tool.get("name", ""),
        "description": tool.get("description", ""),
        "parameters": tool.get("input_schema", {}),
    }
    return {"type": "function", "function": function}
