"""A Responses request, as the chat that llama.cpp makes of it."""

from typing import Any

from admission.core.errors import uncountable, unknown_item
from admission.core.jsonbody import JsonObject

_RESTATED_FIELDS = ("input", "instructions", "tools")


def as_chat(body: JsonObject, items: list[JsonObject]) -> JsonObject:
    """Restate a request for /apply-template. Its other fields stay, since that reads them."""
    messages = []
    if "instructions" in body:
        messages.append({"role": "system", "content": body["instructions"] or ""})
    if isinstance(body["input"], str):
        messages += items
    else:
        for item in items:
            _add(messages, item)
    chat = {key: value for key, value in body.items() if key not in _RESTATED_FIELDS}
    functions = [_function(tool) for tool in body.get("tools") or () if tool["type"] == "function"]
    if functions:
        chat["tools"] = functions
    if effort := (body.get("reasoning") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return {**chat, "messages": messages}


def _add(messages: list[JsonObject], item: JsonObject) -> None:
    kind = item.get("type", "message")
    if kind == "function_call_output":
        content = item["output"] if isinstance(item["output"], str) else _parts(item["output"])
        messages.append({"content": content, "role": "tool", "tool_call_id": item["call_id"]})
    elif kind == "message" and item["role"] != "assistant":
        kept = {key: value for key, value in item.items() if key not in ("type", "status")}
        messages.append({**kept, "content": _parts(item["content"])})
    elif kind in ("message", "function_call", "reasoning"):
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        _add_to_turn(messages[-1], item)
    else:
        raise unknown_item(kind)


def _add_to_turn(turn: JsonObject, item: JsonObject) -> None:
    if item.get("type") == "function_call":
        function = {"arguments": item["arguments"], "name": item["name"]}
        call = {"function": function, "id": item["call_id"], "type": "function"}
        turn.setdefault("tool_calls", []).append(call)
    elif item.get("type") == "reasoning":
        turn.setdefault("content", [])
        turn["reasoning_content"] = item["content"][0]["text"]
    else:
        turn.setdefault("content", []).extend(_parts(item["content"]))


def _parts(content: Any) -> list[JsonObject]:
    if isinstance(content, str):
        return [{"text": content, "type": "text"}]
    return [_part(part) for part in content]


def _part(part: JsonObject) -> JsonObject:
    if part["type"] in ("input_text", "output_text"):
        return {"text": part["text"], "type": "text"}
    if part["type"] == "input_image":
        return {"image_url": {"url": part["image_url"]}, "type": "image_url"}
    raise uncountable("input", "of its parts, only text and images are known")


def _function(tool: JsonObject) -> JsonObject:
    function = {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": {**function, "strict": tool.get("strict", True)}}
