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
    """Read a request, for a release with some support for the newer tools."""
    all_items = responses_input(body)
    tools = objects(body["tools"], "tools") if body.get("tools") else []
    with in_the_form_of("Responses", "input"):
        items, tools = _settle_tools(all_items, tools, support)
        messages = _messages(body.get("instructions"), items)
        if not messages:
            raise invalid("`input` must not be empty.", "input")
        prompt = chat_prompt(messages, _options(body, items, tools))
        slack = _slack_for_guessed_tools(all_items, tools)
    if any("tool_calls" in message for message in prompt.request["messages"]):
        prompt = replace(prompt, names_first=True)
    # A null means "auto" to vLLM.
    may_cut = body.get("truncation", "disabled") != "disabled"
    output = OutputAsk("max_output_tokens", integer(body, "max_output_tokens"))
    job = Job([prompt], "input", output, model=body.get("model"), slack=slack, renamed=_RENAMED)
    if may_cut:
        truncation = Truncation("truncation", keep=-1)
        return replace(job, truncation=truncation, switches_to_disable={"truncation": "disabled"})
    return job


def _slack_for_guessed_tools(items: list[JsonObject], tools: list[JsonObject]) -> Slack | None:
    """Allow for each tool that vLLM words itself, and that was counted in longer words."""
    shown = list(tools)
    for item in items:
        if item.get("type") == "tool_search_output":
            shown += item["tools"]
    guessed = [tool for tool in shown if responses_tools.is_worded_by_vllm(tool)]
    if not guessed:
        return None
    return Slack(below=len(guessed) * _GUESSED_TOOL_TOKENS, above=0)


def _settle_tools(
    items: list[JsonObject], tools: list[JsonObject], support: Support
) -> tuple[list[JsonObject], list[JsonObject]]:
    """Give the items that make messages, and the tools that the server will go by."""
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
    ignored_kinds = set()
    if not support.tool_search:
        ignored_kinds.add("tool_search")
    if not support.custom_tools:
        ignored_kinds.add("custom")
    return kept, [tool for tool in tools if tool["type"] not in ignored_kinds]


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
    if instructions:
        messages.append({"role": "system", "content": instructions})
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
    return messages


def _add_to_turn(messages: list[JsonObject], field: str, parts: Any) -> None:
    """An assistant's items merge into one message, until one of its fields would be set twice."""
    if not messages or messages[-1]["role"] != "assistant" or field in messages[-1]:
        messages.append({"role": "assistant"})
    messages[-1][field] = _first_text(parts)


def _first_text(content: Any) -> Any:
    """Give the text of the first part, which is all that vLLM reads."""
    if isinstance(content, list) and content:
        content = content[0]
    if isinstance(content, dict):
        content = content.get("text")
    return content or ""


def _tool_call(item: JsonObject) -> JsonObject:
    if item["type"] == "custom_tool_call":
        name = item["name"]
        arguments: Any = json.dumps({"input": item.get("input") or ""})
    elif item["type"] == "tool_search_call":
        name = responses_tools.SEARCH_NAME
        arguments = item.get("arguments")
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments or {})
    else:
        name = item["name"]
        if item.get("namespace"):
            name = f"{item['namespace']}__{name}"
        arguments = item["arguments"]
    function = {"name": name, "arguments": arguments}
    return {"id": _call_id(item), "function": function, "type": "function"}


def _tool_result(item: JsonObject) -> JsonObject:
    content = item.get("output")
    if item["type"] == "tool_search_output":
        content = responses_tools.as_loaded_text(item["tools"])
    return {"role": "tool", "content": _content(content), "tool_call_id": _call_id(item)}


def _call_id(item: JsonObject) -> Any:
    if item.get("call_id") is not None or not item["type"].startswith("tool_search"):
        return item.get("call_id")
    if item.get("id") is None:
        raise uncountable("input", "a tool search with no `call_id` is given a random one")
    return item["id"]


def _content(content: Any) -> Any:
    if isinstance(content, list):
        return [_part(part) for part in content]
    return content


def _part(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    if kind != "input_image":
        return part
    image: JsonObject = {"type": "image_url", "image_url": part.get("image_url")}
    if part.get("image_url"):
        image["image_url"] = {"url": part["image_url"]}
    if part.get("uuid"):
        image["uuid"] = part["uuid"]
    return image
