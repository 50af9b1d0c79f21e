"""/v1/responses, restated as the chat request that vLLM makes of it."""

import json
from dataclasses import dataclass, replace
from typing import Any

from admission.apis.conversations import responses_input
from admission.apis.reading import in_the_form_of, integer, objects
from admission.core.count import Slack
from admission.core.errors import invalid, uncountable
from admission.core.inputs import Truncation
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk
from admission.counting.prompts import Chat
from admission.counting.readers import responses_tools
from admission.counting.readers.chat import chat_prompt

_SHARED_WITH_CHAT = ("chat_template_kwargs", "media_io_kwargs", "mm_processor_kwargs")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_CLIENT_TOOLS = ("function", "custom", "namespace", "tool_search")
# How much shorter than ours the server's own wording of a tool may be.
_GUESSED_TOOL_TOKENS = 32
_RENAMED = {"messages": "input", "reasoning_effort": "reasoning.effort"}


@dataclass(frozen=True)
class Support:
    """What a server makes of the tools that are not plain functions."""

    custom_tools: bool = True
    # Tool search, and `additional_tools` items. None if that is not known.
    tool_search: bool | None = None
    # It may run a built-in tool itself, and then prompt the model again.
    runs_builtin_tools: bool = False


def read(body: JsonObject, support: Support = Support()) -> Job[Chat]:
    given = responses_input(body)
    tools = objects(body["tools"], "tools") if body.get("tools") else []
    with in_the_form_of("Responses", "input"):
        items, tools = _settle_tools(given, tools, support)
        messages = _messages(body.get("instructions"), items)
        if not messages:
            raise invalid("`input` must not be empty.", "input")
        prompt = chat_prompt(messages, _options(body, items, tools))
        loaded = [
            one for it in given if it.get("type") == "tool_search_output" for one in it["tools"]
        ]
        guessed = sum(map(responses_tools.is_worded_by_vllm, tools + loaded))
    if any("tool_calls" in message for message in prompt.request["messages"]):
        prompt = replace(prompt, names_first=True)
    # A null means "auto" to vLLM.
    may_cut = body.get("truncation", "disabled") != "disabled"
    return Job(
        [prompt],
        "input",
        OutputAsk("max_output_tokens", integer(body, "max_output_tokens")),
        Truncation("truncation", -1) if may_cut else None,
        body.get("model"),
        slack=Slack(below=guessed * _GUESSED_TOOL_TOKENS, above=0) if guessed else None,
        switches_off={"truncation": "disabled"} if may_cut else {},
        renamed=_RENAMED,
    )


def _settle_tools(
    items: list[JsonObject], tools: list[JsonObject], support: Support
) -> tuple[list[JsonObject], list[JsonObject]]:
    """The items that make messages, and the tools that the server will go by."""
    kept = []
    for item in items:
        if item.get("type") != "additional_tools":
            kept.append(item)
        elif support.tool_search:
            tools = responses_tools.merge(tools, item["tools"])
        elif support.tool_search is None:
            raise uncountable(
                "input", "`additional_tools` depends on the release, which is not known"
            )
        else:  # an earlier release takes it for a message with nothing in it
            kept.append({"role": item["role"], "content": []})
    kinds = {tool["type"] for tool in tools}
    if support.runs_builtin_tools and not kinds.issubset(_CLIENT_TOOLS):
        raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
    if support.tool_search is None and any(map(responses_tools.is_client_search, tools)):
        raise uncountable("tools", "`tool_search` depends on the release, which is not known")
    ignored = {"tool_search": not support.tool_search, "custom": not support.custom_tools}
    return kept, [tool for tool in tools if not ignored.get(tool["type"])]


def _options(body: JsonObject, items: list[JsonObject], tools: list[JsonObject]) -> JsonObject:
    last = items[-1] if items else {}
    unfinished = last.get("status") in ("in_progress", "incomplete")
    continues = unfinished and last.get("type", "message") in ("message", "reasoning")
    return {
        **{name: body.get(name) for name in _SHARED_WITH_CHAT},
        "tools": responses_tools.as_chat_tools(tools),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
        # Unlike chat, this route leaves the tokenizer to add its start token.
        "add_special_tokens": True,
    }


def _messages(instructions: Any, items: list[JsonObject]) -> list[JsonObject]:
    messages: list[JsonObject] = []
    for item in items:
        kind = item.get("type", "message")
        if kind in _CALLS:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            messages[-1].setdefault("tool_calls", []).append(_tool_call(item))
        elif kind in _OUTPUTS:
            messages.append(_tool_result(item))
        elif kind == "reasoning":
            _add_to_turn(messages, "reasoning", item.get("content") or item.get("summary"))
        elif kind != "message":
            raise uncountable("input", f"items of type {str(kind)[:50]!r} have no known rendering")
        elif item["role"] == "assistant":
            _add_to_turn(messages, "content", item.get("content"))
        else:
            kept = {key: item[key] for key in item.keys() - {"type", "id", "status"}}
            messages.append({**kept, "content": _content(item.get("content"))})
    return [{"role": "system", "content": instructions}, *messages] if instructions else messages


def _add_to_turn(messages: list[JsonObject], field: str, parts: Any) -> None:
    """An assistant's items merge into one message, until one of its fields would be set twice."""
    if not messages or messages[-1]["role"] != "assistant" or field in messages[-1]:
        messages.append({"role": "assistant"})
    # It reads only the first part.
    first = next(iter(parts), "") if isinstance(parts, list) else parts
    messages[-1][field] = (first.get("text") if isinstance(first, dict) else first) or ""


def _tool_call(item: JsonObject) -> JsonObject:
    if item["type"] == "custom_tool_call":
        name, arguments = item["name"], json.dumps({"input": item.get("input") or ""})
    elif item["type"] == "tool_search_call":
        name, given = responses_tools.SEARCH_NAME, item.get("arguments")
        arguments = given if isinstance(given, str) else json.dumps(given or {})
    else:
        name = f"{item['namespace']}__{item['name']}" if item.get("namespace") else item["name"]
        arguments = item["arguments"]
    function = {"name": name, "arguments": arguments}
    return {"id": _call_id(item), "function": function, "type": "function"}


def _tool_result(item: JsonObject) -> JsonObject:
    loads = item["type"] == "tool_search_output"
    content = responses_tools.as_loaded_text(item["tools"]) if loads else item.get("output")
    return {"role": "tool", "content": _content(content), "tool_call_id": _call_id(item)}


def _call_id(item: JsonObject) -> Any:
    found = item.get("call_id")
    if found is None and item["type"].startswith("tool_search"):
        found = item.get("id")
        if found is None:
            raise uncountable("input", "a tool search with no `call_id` is given a random one")
    return found


def _content(content: Any) -> Any:
    return [_part(part) for part in content] if isinstance(content, list) else content


def _part(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    if kind == "input_image":
        url, named = part.get("image_url"), {"uuid": part["uuid"]} if part.get("uuid") else {}
        return {"type": "image_url", "image_url": url and {"url": url}, **named}
    return part
