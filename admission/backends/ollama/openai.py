"""Ollama's OpenAI routes, restated as the native requests that it makes of them."""

import json
from collections.abc import Iterator
from typing import Any

from admission.backends.ollama import native
from admission.backends.ollama.fields import fields
from admission.backends.ollama.native import Native, generation, no_media, output_limit
from admission.core.errors import invalid, uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.wire.conversations import responses_input
from admission.wire.reading import in_the_form_of

# The releases that begin to read a namespace's tools, and to run a web search themselves.
_NAMESPACES_FROM = (0, 32, 7)
_WEB_SEARCH_FROM = (0, 32, 10)


def read_chat(body: JsonObject) -> Job[Native]:
    with in_the_form_of("OpenAI chat", "messages"):
        given = [fields(message) for message in body.get("messages") or ()]
        names = {call["id"]: call["function"]["name"] for one in given for call in _calls(one)}
        messages = [made for message in given for made in _chat_messages(message, names)]
        reasoning = body.get("reasoning")
        effort = (
            body.get("reasoning_effort") if reasoning is None else fields(reasoning).get("effort")
        )
    request = _pick(body, "model", "tools", "_debug_render_only") | {"messages": messages}
    ask = output_limit("max_tokens", body.get("max_tokens"))
    return generation("/api/chat", request | _think(effort), "messages", ask)


def read_completion(body: JsonObject) -> Job[Native]:
    if not isinstance(body.get("prompt"), str | None):
        raise invalid("`prompt` must be one string on this server.", "prompt")
    request = _pick(body, "model", "prompt", "suffix", "_debug_render_only")
    ask = output_limit("max_tokens", body.get("max_tokens"))
    return generation("/api/generate", request, "prompt", ask)


def read_embeddings(body: JsonObject) -> Job[Native]:
    job = native.read_embed(_pick(body, "model", "input"))
    # Unlike the native route, this one embeds an empty string.
    return native.read_embed({**body, "input": [""]}) if body.get("input") == "" else job


def read_responses(body: JsonObject, version: tuple[int, ...]) -> Job[Native]:
    items = responses_input(body) if body.get("input") != "" else []
    with in_the_form_of("Responses", "input"):
        messages = _responses_messages([fields(item) for item in items])
        if body.get("instructions"):
            messages.insert(0, {"role": "system", "content": body["instructions"]})
        tools = [made for tool in body.get("tools") or () for made in _tools(fields(tool), version)]
        effort = fields(body.get("reasoning")).get("effort")
    request = _pick(body, "model") | {"messages": messages, "tools": tools} | _think(effort)
    ask = output_limit("max_output_tokens", body.get("max_output_tokens"))
    return generation("/api/chat", request, "input", ask)


def tool_call(call_id: Any, name: Any, arguments: Any) -> JsonObject:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def _pick(body: JsonObject, *names: str) -> JsonObject:
    return {name: body[name] for name in names if name in body}


def _think(effort: Any) -> JsonObject:
    return {"think": False if effort == "none" else effort} if effort else {}


def _arguments(text: str, param: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise invalid(f"The arguments of a tool call in `{param}` are not JSON.", param) from None


def _calls(message: JsonObject) -> list[JsonObject]:
    calls = [fields(call) for call in message.get("tool_calls") or ()]
    functions = [fields(call.get("function")) for call in calls]
    return [
        tool_call(call.get("id"), one.get("name"), _arguments(one.get("arguments", ""), "messages"))
        for call, one in zip(calls, functions, strict=True)
    ]


def _chat_messages(message: JsonObject, names: dict[Any, Any]) -> list[JsonObject]:
    role, content, called = message.get("role"), message.get("content"), message.get("tool_call_id")
    rest = {
        "thinking": message.get("reasoning"),
        "tool_calls": _calls(message),
        "tool_call_id": called,
    }
    if str(role).lower() == "tool" and content is not None:
        rest["tool_name"] = message.get("name") or (called and names.get(called))
    if not isinstance(content, list):
        return [{"role": role, "content": content, **rest}]
    if any(part["type"] != "text" for part in content):
        raise no_media("messages")
    # Each part is a message of its own, and the other fields are kept only beside a call.
    made = [{"role": role, "content": part["text"]} for part in content]
    if rest["tool_calls"] and not made:
        raise uncountable("messages", "calls with an empty list as content join the turn before")
    if rest["tool_calls"]:
        made[-1] |= rest
    return made


def _responses_messages(items: list[JsonObject]) -> list[JsonObject]:
    messages: list[JsonObject] = []
    thought = ""
    for item in items:
        kind = item.get("type") or "message"
        if kind == "reasoning":
            thought = item.get("encrypted_content") or ""  # Ollama keeps it there, in the clear
            continue
        if kind == "message":
            messages.append({"role": item.get("role"), "content": _text(item.get("content"))})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            arguments = _arguments(item.get("arguments") or "{}", "input")
            call = tool_call(item.get("call_id"), item.get("name"), arguments)
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            said = _text(item.get("output"))
            messages.append({"role": "tool", "content": said, "tool_call_id": item.get("call_id")})
        else:
            raise uncountable("input", f"items of type {str(kind)[:50]!r} have no known rendering")
        if thought and messages[-1]["role"] == "assistant":
            messages[-1]["thinking"], thought = thought, ""
    return [*messages, {"role": "assistant", "thinking": thought}] if thought else messages


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return "" + (content or "")
    parts = [fields(part) for part in content]
    if any(part["type"] not in ("input_text", "output_text") for part in parts):
        raise no_media("input")
    return "".join(part.get("text") or "" for part in parts)


def _tools(tool: JsonObject, version: tuple[int, ...]) -> Iterator[JsonObject]:
    if tool.get("type") == "web_search" and version >= _WEB_SEARCH_FROM:
        raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
    if tool.get("type") != "namespace" or version < _NAMESPACES_FROM:
        function = _pick(tool, "name", "description")
        if tool.get("parameters"):
            # They pass through a Go map, which sorts its keys.
            function["parameters"] = json.loads(json.dumps(tool["parameters"], sort_keys=True))
        yield {"type": tool.get("type"), "function": function}
        return
    prefix = f"{tool['name']}." if tool.get("name") else ""
    for made in (one for member in tool["tools"] for one in _tools(fields(member), version)):
        made["function"]["name"] = prefix + made["function"]["name"].removeprefix(prefix)
        yield made
