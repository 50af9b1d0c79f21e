"""/v1/responses, restated as the chat request that vLLM makes of it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from admission.dialects.chat import chat_prompt
from admission.dialects.job import Job, integer, objects
from admission.errors import Code, Refusal, invalid, uncountable
from admission.jsonbody import JsonObject
from admission.policy.inputs import Truncation
from admission.policy.output import OutputAsk

_SHARED_WITH_CHAT = ("chat_template_kwargs", "media_io_kwargs", "mm_processor_kwargs")
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")

# vLLM shows a custom tool as a function of one string. Ours has the longer description, so the
# count is an upper bound.
_CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {
        "input": {
            "type": "string",
            "description": "Whatever text the model wishes to hand over, in no particular format.",
        }
    },
    "required": ["input"],
    "additionalProperties": False,
}


def read(body: JsonObject) -> Job:
    if body.get("previous_response_id") is not None:
        raise uncountable(
            "previous_response_id", "the history is on the server; send it in `input`"
        )
    if body.get("previous_input_messages"):
        raise uncountable("previous_input_messages", "send the history in `input`")
    given = body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    items = [] if items == [] else objects(items, "input")
    tools = objects(body["tools"], "tools") if body.get("tools") else []
    try:
        prompt = chat_prompt(
            _messages(body.get("instructions"), items), _options(body, items, tools)
        )
    except (AttributeError, KeyError, TypeError):
        raise invalid("`input`, `tools` or `reasoning` is not in the Responses form.") from None
    if any("tool_calls" in message for message in prompt.request["messages"]):
        prompt = replace(prompt, names_first=True)
    # A null means "auto" to vLLM.
    may_cut = body.get("truncation", "disabled") != "disabled"
    return Job(
        [prompt],
        "input",
        OutputAsk("max_output_tokens", integer(body, "max_output_tokens")),
        ("max_output_tokens",),
        Truncation("truncation", -1) if may_cut else None,
        exact=all(tool["type"] != "custom" for tool in tools),
    )


def _options(body: JsonObject, items: list[JsonObject], tools: list[JsonObject]) -> JsonObject:
    last = items[-1] if items else {}
    unfinished = last.get("status") in ("in_progress", "incomplete")
    continues = unfinished and last.get("type", "message") in ("message", "reasoning")
    return {
        **{name: body.get(name) for name in _SHARED_WITH_CHAT},
        "tools": [
            {"type": "function", "function": one} for tool in tools for one in _functions(tool)
        ],
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
        # Unlike chat, this route leaves the tokenizer to add its start token.
        "add_special_tokens": True,
    }


def _functions(tool: JsonObject) -> Iterator[JsonObject]:
    if tool["type"] == "function":
        yield {name: tool[name] for name in _FUNCTION_FIELDS if name in tool}
    elif tool["type"] == "custom":
        yield {
            "name": tool["name"],
            "description": tool.get("description"),
            "parameters": _CUSTOM_TOOL_SCHEMA,
        }
    elif tool["type"] == "namespace":
        for member in tool["tools"]:
            if member["type"] == "function":
                yield from _functions({**member, "name": f"{tool['name']}__{member['name']}"})
    else:
        raise uncountable(
            "tools", "a server-side tool or a tool search adds to the prompt as it runs"
        )


def _messages(instructions: Any, items: list[JsonObject]) -> list[JsonObject]:
    messages: list[JsonObject] = []
    for item in items:
        kind = item.get("type", "message")
        if kind in ("function_call", "custom_tool_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            messages[-1].setdefault("tool_calls", []).append(_tool_call(item))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            content = _content(item.get("output"))
            messages.append(
                {"role": "tool", "content": content, "tool_call_id": item.get("call_id")}
            )
        elif kind == "reasoning":
            _add_to_turn(messages, "reasoning", item.get("content") or item.get("summary"))
        elif kind != "message":
            raise uncountable("input", f"items of type {str(kind)[:50]!r} have no known rendering")
        elif item["role"] == "assistant":
            _add_to_turn(messages, "content", item.get("content"))
        else:
            messages.append({**item, "content": _content(item.get("content"))})
    return [{"role": "system", "content": instructions}, *messages] if instructions else messages


def _add_to_turn(messages: list[JsonObject], field: str, parts: Any) -> None:
    """An assistant's items merge into one message, until one of its fields would be set twice."""
    if not messages or messages[-1]["role"] != "assistant" or field in messages[-1]:
        messages.append({"role": "assistant"})
    parts = parts if isinstance(parts, list) else [parts or ""]
    texts = [part if isinstance(part, str) else part.get("text", "") for part in parts]
    if any(part if isinstance(part, str) else part.get("text", part) for part in parts[1:]):
        raise Refusal(
            Code.TRUNCATION_REFUSED,
            f"An assistant or reasoning item has {len(texts)} parts, and the server reads only "
            "the first. Join them into one.",
            param="input",
        )
    messages[-1][field] = texts[0] if texts else ""


def _tool_call(item: JsonObject) -> JsonObject:
    if item["type"] == "custom_tool_call":
        name, arguments = item["name"], json.dumps({"input": item.get("input") or ""})
    else:
        name = f"{item['namespace']}__{item['name']}" if item.get("namespace") else item["name"]
        arguments = item["arguments"]
    function = {"name": name, "arguments": arguments}
    return {"id": item["call_id"], "function": function, "type": "function"}


def _content(content: Any) -> Any:
    return [_part(part) for part in content] if isinstance(content, list) else content


def _part(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    if kind == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return part
