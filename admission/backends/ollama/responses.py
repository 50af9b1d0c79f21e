"""Ollama's /v1/responses, restated as the native chat that it makes of it."""

import json
from typing import Any

from admission.apis.conversations import responses_input
from admission.apis.reading import in_the_form_of, label, text_or_empty
from admission.backends.ollama.fields import fields
from admission.backends.ollama.native import Native, generation, output_limit
from admission.backends.ollama.restating import (
    format_field,
    image_data,
    parsed_arguments,
    pick,
    think_field,
    tool_call,
)
from admission.backends.probe import Version
from admission.core.errors import uncountable, unknown_item
from admission.core.job import Job
from admission.core.jsonbody import JsonObject

# The releases that begin to read a namespace's tools, and to run a web search themselves.
_NAMESPACES_FROM = (0, 32, 7)
_WEB_SEARCH_FROM = (0, 32, 10)
# The release that joins an assistant's message, between a call and its output, to the call.
_JOINS_FROM = (0, 32, 10)
_KNOWN_PARTS = ("input_text", "output_text", "input_image")


def read(body: JsonObject, version: Version) -> Job[Native]:
    """Read a request as a release of Ollama does."""
    items = responses_input(body | {"input": body.get("input") or []})
    request = pick(body, "model")
    with in_the_form_of("Responses", "input"):
        messages = _messages([fields(item) for item in items], version)
        if body.get("instructions"):
            messages.insert(0, {"role": "system", "content": body["instructions"]})
        request["messages"] = messages
        request["tools"] = _tools(body.get("tools") or [], version) or None
        request |= format_field(fields(fields(body.get("text")).get("format")))
        request |= think_field(fields(body.get("reasoning")).get("effort"))
    ask = output_limit("max_output_tokens", body.get("max_output_tokens"))
    return generation("/api/chat", request, "input", ask)


def _messages(items: list[JsonObject], version: Version) -> list[JsonObject]:
    messages: list[JsonObject] = []
    # A thought waits for the assistant's next message.
    thought = ""
    for item, following in zip(items, [*items[1:], {}], strict=False):
        if item.get("type") == "reasoning":
            thought = item.get("encrypted_content") or ""  # Ollama keeps it there, in the clear
            continue
        _add_item(messages, item, following if version >= _JOINS_FROM else {})
        if thought and messages[-1]["role"] == "assistant":
            messages[-1]["thinking"] = thought
            thought = ""
    if thought:
        messages.append({"role": "assistant", "thinking": thought})
    return messages


def _add_item(messages: list[JsonObject], item: JsonObject, following: JsonObject) -> None:
    kind = item.get("type") or "message"
    if kind == "message":
        message = {"role": item.get("role"), **_content(item.get("content"))}
        if message["role"] == "assistant" and messages and _answers(following, messages[-1]):
            texts = messages[-1].get("content"), message["content"]
            messages[-1]["content"] = "\n".join(text for text in texts if text)
        else:
            messages.append(message)
    elif kind == "function_call":
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        arguments = parsed_arguments(item.get("arguments") or "{}", "input")
        call = tool_call(item.get("call_id"), item.get("name"), arguments)
        messages[-1].setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        content = _content(item.get("output"))
        messages.append({"role": "tool", **content, "tool_call_id": item.get("call_id")})
    else:
        raise unknown_item(kind)


def _answers(item: JsonObject, message: JsonObject) -> bool:
    """Whether an item is the output of one of a message's calls."""
    if item.get("type") != "function_call_output":
        return False
    return any(call["id"] == item.get("call_id") for call in message.get("tool_calls", ()))


def _content(content: Any) -> JsonObject:
    if not isinstance(content, list):
        return {"content": text_or_empty(content)}
    parts = [fields(part) for part in content]
    if any(part["type"] not in _KNOWN_PARTS for part in parts):
        raise uncountable("input", "of its parts, only text and images are known")
    text = "".join(part.get("text") or "" for part in parts)
    images = [image_data(part["image_url"]) for part in parts if part.get("image_url")]
    return {"content": text, "images": images}


def _tools(originals: list[JsonObject], version: Version) -> list[JsonObject]:
    tools = []
    for tool in map(fields, originals):
        if tool.get("type") == "web_search" and version >= _WEB_SEARCH_FROM:
            raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
        if tool.get("type") == "namespace" and version >= _NAMESPACES_FROM:
            tools += _members_of(tool, version)
        else:
            tools.append(_function(tool))
    return tools


def _function(tool: JsonObject) -> JsonObject:
    function = pick(tool, "name", "description")
    if tool.get("parameters"):
        # They pass through a Go map, which sorts its keys.
        function["parameters"] = json.loads(json.dumps(tool["parameters"], sort_keys=True))
    return {"type": tool.get("type"), "function": function}


def _members_of(namespace: JsonObject, version: Version) -> list[JsonObject]:
    """Give a namespace's tools, each with the namespace's name before its own."""
    prefix = ""
    if namespace.get("name"):
        prefix = f"{label(namespace['name'], 'tools')}."
    members = _tools(namespace["tools"], version)
    for member in members:
        function = member["function"]
        function["name"] = label(prefix + function["name"].removeprefix(prefix), "tools")
    return members
