"""Ollama's /v1/messages, restated as the native chat that it makes of it."""

from typing import Any

from admission.apis.reading import in_the_form_of, objects, text_or_empty
from admission.backends.ollama.fields import fields
from admission.backends.ollama.native import Native, generation, output_limit
from admission.backends.ollama.restating import tool_call
from admission.core.errors import uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject

_THINK_OF_EFFORT = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "max"}


def read(body: JsonObject) -> Job[Native]:
    """Read a request to /v1/messages."""
    with in_the_form_of("Messages", "messages"):
        turns = objects(body.get("messages"), "messages")
        messages = []
        if system := _text(body.get("system")):
            messages.append({"role": "system", "content": system})
        for turn in map(fields, turns):
            messages += _messages(turn["role"].lower(), _blocks(turn.get("content")))
        tools = [_tool(fields(tool)) for tool in body.get("tools") or ()]
        request = {"model": body.get("model"), "messages": messages, "tools": tools or None}
        request |= _think_field(body)
    ask = output_limit("max_tokens", body.get("max_tokens"))
    return generation("/api/chat", request, "messages", ask, think_is_a_wish=True)


def _blocks(content: Any) -> list[JsonObject]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [fields(block) for block in content or ()]


def _messages(role: str, blocks: list[JsonObject]) -> list[JsonObject]:
    """Give one message for a turn's own content, and one for each tool result in it."""
    last_thought = ""
    calls = []
    results = []
    for block in blocks:
        if block["type"] == "thinking" and block.get("thinking") is not None:
            last_thought = text_or_empty(block["thinking"])
        elif block["type"] in ("tool_use", "server_tool_use"):
            calls.append(tool_call(block.get("id"), block.get("name"), block.get("input") or {}))
        elif block["type"] == "tool_result":
            results.append(_tool_result(block))
        elif block["type"] == "web_search_tool_result":
            results.append(_search_result(block))
    own = {
        "content": _text(blocks),
        "images": _images(blocks),
        "thinking": last_thought,
        "tool_calls": calls,
    }
    if not any(own.values()):
        return results
    message = {"role": role, **own}
    if role == "user":
        return [*results, message]
    return [message, *results]


def _tool_result(block: JsonObject) -> JsonObject:
    return {
        "role": "tool",
        "content": _text(block.get("content")),
        "images": _images(block.get("content")),
        "tool_call_id": block.get("tool_use_id"),
    }


def _search_result(block: JsonObject) -> JsonObject:
    """Give the result of a past web search, of which Ollama prints the titles and addresses."""
    content = block.get("content")
    if not isinstance(content, list) or any(
        page["type"] != "web_search_result" for page in content
    ):
        raise uncountable("messages", "of a web search's results, only a list of pages is known")
    lines = [f"- {page.get('title', '')}: {page.get('url', '')}\n" for page in content]
    return {"role": "tool", "content": "".join(lines), "tool_call_id": block.get("tool_use_id")}


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return text_or_empty(content)
    return "".join(block.get("text") or "" for block in content if block["type"] == "text")


def _images(content: Any) -> list[Any]:
    if not isinstance(content, list):
        return []
    return [fields(block["source"])["data"] for block in content if block["type"] == "image"]


def _tool(tool: JsonObject) -> JsonObject:
    if (tool.get("type") or "").startswith("web_search"):
        raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": tool.get("input_schema"),
    }
    return {"type": "function", "function": function}


def _think_field(body: JsonObject) -> JsonObject:
    switch = fields(body.get("thinking")).get("type")
    if switch in ("enabled", "disabled"):
        return {"think": switch == "enabled"}
    effort = (fields(body.get("output_config")).get("effort") or "").strip().lower()
    if effort in _THINK_OF_EFFORT:
        return {"think": _THINK_OF_EFFORT[effort]}
    return {}
