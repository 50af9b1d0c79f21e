"""Ollama's /v1/messages, restated as the native chat that it makes of it."""

from typing import Any

from admission.apis.reading import in_the_form_of, objects
from admission.backends.ollama.fields import fields
from admission.backends.ollama.native import Native, generation, output_limit
from admission.backends.ollama.openai import tool_call
from admission.core.errors import uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject

_EFFORTS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "max"}


def read(body: JsonObject) -> Job[Native]:
    with in_the_form_of("Messages", "messages"):
        turns = [_turn(fields(turn)) for turn in objects(body.get("messages"), "messages")]
        system = _text(body.get("system"))
        made = [{"role": "system", "content": system}] if system else []
        made += [one for turn in turns for one in _messages(turn)]
        tools = [_tool(fields(tool)) for tool in body.get("tools") or ()]
        request = {
            "model": body.get("model"),
            "messages": made,
            "tools": tools or None,
            **_think(body),
        }
    ask = output_limit("max_tokens", body.get("max_tokens"))
    return generation("/api/chat", request, "messages", ask, think_is_a_wish=True)


def _turn(turn: JsonObject) -> JsonObject:
    content = turn.get("content")
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {"role": turn["role"].lower(), "content": [fields(block) for block in blocks or ()]}


def _messages(turn: JsonObject) -> list[JsonObject]:
    def of_type(kind: str) -> list[JsonObject]:
        return [block for block in turn["content"] if block["type"] == kind]

    thoughts = [
        block["thinking"] for block in of_type("thinking") if block.get("thinking") is not None
    ]
    said = {
        "content": _text(turn["content"]),
        "images": _images(turn["content"]),
        "thinking": "".join(thoughts[-1:]),
        "tool_calls": [
            tool_call(block.get("id"), block.get("name"), block.get("input") or {})
            for block in of_type("tool_use")
        ],
    }
    own = [{"role": turn["role"], **said}] if any(said.values()) else []
    results = [
        {
            "role": "tool",
            "content": _text(one.get("content")),
            "images": _images(one.get("content")),
            "tool_call_id": one.get("tool_use_id"),
        }
        for one in of_type("tool_result")
    ]
    return results + own if turn["role"] == "user" else own + results


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return "" + (content or "")
    return "".join(block.get("text") or "" for block in content if block["type"] == "text")


def _images(content: Any) -> list[Any]:
    blocks = content if isinstance(content, list) else ()
    return [fields(one["source"])["data"] for one in blocks if one["type"] == "image"]


def _tool(tool: JsonObject) -> JsonObject:
    if (tool.get("type") or "").startswith("web_search"):
        raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
    function = {"name": tool.get("name"), "description": tool.get("description")}
    return {"type": "function", "function": {**function, "parameters": tool.get("input_schema")}}


def _think(body: JsonObject) -> JsonObject:
    switch = fields(body.get("thinking")).get("type")
    if switch in ("enabled", "disabled"):
        return {"think": switch == "enabled"}
    effort = (fields(body.get("output_config")).get("effort") or "").strip().lower()
    return {"think": _EFFORTS[effort]} if effort in _EFFORTS else {}
