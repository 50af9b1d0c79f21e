"""Ollama's OpenAI routes, restated as the native requests that it makes of them."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from admission.apis.conversations import moved_to_max_tokens, responses_input
from admission.apis.reading import in_the_form_of, label
from admission.backends.ollama import embeddings, native
from admission.backends.ollama.fields import fields
from admission.backends.ollama.native import Native, generation, output_limit
from admission.core.errors import invalid, uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject

# The releases that begin to read a namespace's tools, and to run a web search themselves.
_NAMESPACES_FROM = (0, 32, 7)
_WEB_SEARCH_FROM = (0, 32, 10)
# The release that joins an assistant's message, between a call and its output, to the call.
_JOINS_FROM = (0, 32, 10)
# A release that does not know these rejects the real request by itself.
_EFFORTS = {"none": False, "minimal": "low", "xhigh": "max", "ultra": "max"}


def read_chat(body: JsonObject) -> Job[Native]:
    with in_the_form_of("OpenAI chat", "messages"):
        given = [fields(message) for message in body.get("messages") or ()]
        names = {call["id"]: call["function"]["name"] for one in given for call in _calls(one)}
        messages = [made for message in given for made in _chat_messages(message, names)]
        reasoning = body.get("reasoning")
        effort = (
            body.get("reasoning_effort") if reasoning is None else fields(reasoning).get("effort")
        )
        wanted = _format(fields(body.get("response_format")))
    request = _pick(body, "model", "tools", "_debug_render_only") | {"messages": messages} | wanted
    ask = moved_to_max_tokens(
        output_limit("max_tokens", body.get("max_tokens")),
        output_limit("max_completion_tokens", body.get("max_completion_tokens")),
    )
    return generation("/api/chat", request | _think(effort), "messages", ask)


def read_completion(body: JsonObject) -> Job[Native]:
    if not isinstance(body.get("prompt"), str | None):
        raise invalid("`prompt` must be one string on this server.", "prompt")
    request = _pick(body, "model", "prompt", "suffix", "_debug_render_only")
    ask = output_limit("max_tokens", body.get("max_tokens"))
    return generation("/api/generate", request, "prompt", ask)


def read_embeddings(body: JsonObject) -> Job[Native]:
    form = str(body.get("encoding_format") or "float").lower()
    answer = partial(embeddings.as_openai, in_base64=form == "base64")
    # Unlike the native route, this one embeds an empty string.
    given = _pick(body, "model", "input", "dimensions") | (
        {"input": [""]} if body.get("input") == "" else {}
    )
    return native.embedding(given, "input", answer=answer if form in ("float", "base64") else None)


def read_responses(body: JsonObject, version: tuple[int, ...]) -> Job[Native]:
    items = responses_input(body) if body.get("input") != "" else []
    with in_the_form_of("Responses", "input"):
        messages = _responses_messages([fields(item) for item in items], version)
        if body.get("instructions"):
            messages.insert(0, {"role": "system", "content": body["instructions"]})
        tools = [made for tool in body.get("tools") or () for made in _tools(fields(tool), version)]
        effort = fields(body.get("reasoning")).get("effort")
        wanted = _format(fields(fields(body.get("text")).get("format"))) | _think(effort)
    request = _pick(body, "model") | {"messages": messages, "tools": tools or None} | wanted
    ask = output_limit("max_output_tokens", body.get("max_output_tokens"))
    return generation("/api/chat", request, "input", ask)


def tool_call(call_id: Any, name: Any, arguments: Any) -> JsonObject:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def _pick(body: JsonObject, *names: str) -> JsonObject:
    return {name: body[name] for name in names if name in body}


def _think(effort: Any) -> JsonObject:
    return {"think": _EFFORTS.get(str(effort), effort)} if effort else {}


def _format(given: JsonObject) -> JsonObject:
    """Only that there is one matters to the count."""
    return {"format": "json"} if given.get("type") in ("json_object", "json_schema") else {}


def _image(url: Any) -> str:
    """Ollama rejects any but a data URL, and so does the preflight."""
    return str(url["url"] if isinstance(url, dict) else url).rpartition(";base64,")[2]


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
        rest["tool_name"] = message.get("name") or (called and label(names.get(called), "messages"))
    if not isinstance(content, list):
        return [{"role": role, "content": content, **rest}]
    # Each part is a message of its own, and the other fields are kept only beside a call.
    made = [{"role": label(role, "messages"), **_chat_part(part)} for part in content]
    if rest["tool_calls"] and not made:
        raise uncountable("messages", "calls with an empty list as content join the turn before")
    if rest["tool_calls"]:
        made[-1] |= rest
    return made


def _chat_part(part: JsonObject) -> JsonObject:
    if part["type"] not in ("text", "image_url"):
        raise uncountable("messages", "of its parts, only text and images are known")
    return (
        {"content": part["text"]}
        if part["type"] == "text"
        else {"images": [_image(part["image_url"])]}
    )


def _responses_messages(items: list[JsonObject], version: tuple[int, ...]) -> list[JsonObject]:
    messages: list[JsonObject] = []
    thought = ""
    for item, following in zip(items, [*items[1:], {}], strict=False):
        kind = item.get("type") or "message"
        if kind == "reasoning":
            thought = item.get("encrypted_content") or ""  # Ollama keeps it there, in the clear
            continue
        if kind == "message":
            said = {"role": item.get("role"), **_said(item.get("content"))}
            _add_message(messages, said, following if version >= _JOINS_FROM else {})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            arguments = _arguments(item.get("arguments") or "{}", "input")
            call = tool_call(item.get("call_id"), item.get("name"), arguments)
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            said = _said(item.get("output"))
            messages.append({"role": "tool", **said, "tool_call_id": item.get("call_id")})
        else:
            raise uncountable("input", f"items of type {str(kind)[:50]!r} have no known rendering")
        if thought and messages[-1]["role"] == "assistant":
            messages[-1]["thinking"], thought = thought, ""
    return [*messages, {"role": "assistant", "thinking": thought}] if thought else messages


def _add_message(messages: list[JsonObject], said: JsonObject, following: JsonObject) -> None:
    last = messages[-1] if messages else {}
    answered = following.get("type") == "function_call_output" and following.get("call_id")
    if said["role"] == "assistant" and any(c["id"] == answered for c in last.get("tool_calls", ())):
        last["content"] = "\n".join(filter(None, (last.get("content"), said["content"])))
    else:
        messages.append(said)


def _said(content: Any) -> JsonObject:
    if not isinstance(content, list):
        return {"content": "" + (content or "")}
    parts = [fields(part) for part in content]
    if any(part["type"] not in ("input_text", "output_text", "input_image") for part in parts):
        raise uncountable("input", "of its parts, only text and images are known")
    images = [_image(part["image_url"]) for part in parts if part.get("image_url")]
    return {"content": "".join(part.get("text") or "" for part in parts), "images": images}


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
    prefix = f"{label(tool['name'], 'tools')}." if tool.get("name") else ""
    for made in (one for member in tool["tools"] for one in _tools(fields(member), version)):
        made["function"]["name"] = label(
            prefix + made["function"]["name"].removeprefix(prefix), "tools"
        )
        yield made
