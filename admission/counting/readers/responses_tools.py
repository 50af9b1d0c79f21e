"""The tools of a Responses request, as the functions that vLLM shows the model."""

import json
from collections.abc import Iterator
from typing import Any

from admission.apis.reading import label
from admission.core.jsonbody import JsonObject

SEARCH_NAME = "tool_search"
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")
# The order in which a tool that a search loaded is printed.
_LOADED_FIELDS = ("name", "parameters", "type", "allowed_callers", "description", "output_schema")


def _one_string(name: str, description: str) -> JsonObject:
    properties = {name: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [name]}


# vLLM has wording of its own for these three. Ours is longer, so the count is an upper bound.
_CUSTOM_SCHEMA = {
    **_one_string("input", "Whatever text the model wishes to hand over, in no particular format."),
    "additionalProperties": False,
}
_SEARCH_SCHEMA = _one_string("query", "The words that describe the tool which is being looked for.")
_SEARCH_DESCRIPTION = (
    "Looks among the tools that have not been loaded so far, and loads any that fit."
)


def is_client_search(tool: JsonObject) -> bool:
    """Whether it is a search for tools that the client runs, and not the server."""
    return bool(tool["type"] == "tool_search" and tool.get("execution") == "client")


def is_worded_by_vllm(tool: JsonObject) -> bool:
    """Whether vLLM shows the model words of its own for a tool."""
    is_described = tool.get("description") and tool.get("parameters")
    return tool["type"] == "custom" or (is_client_search(tool) and not is_described)


def as_chat_tools(tools: list[JsonObject]) -> list[JsonObject]:
    """Restate a request's tools for /tokenize."""
    chat_tools = []
    for function in _functions(tools):
        kept = {key: function[key] for key in _FUNCTION_FIELDS if key in function}
        chat_tools.append({"type": "function", "function": kept})
    return chat_tools


def as_loaded_text(tools: list[JsonObject]) -> str:
    """Give a tool search's result as the model reads it: a line of JSON for each function."""
    lines = []
    for function in _functions([tool for tool in tools if not is_client_search(tool)]):
        ordered = dict.fromkeys(_LOADED_FIELDS) | function | {"strict": None, "defer_loading": None}
        shown = {key: value for key, value in ordered.items() if value is not None}
        lines.append(json.dumps(shown, ensure_ascii=False))
    return "\n".join(lines)


def merge(tools: list[JsonObject], added: list[JsonObject]) -> list[JsonObject]:
    """Append `added`. One that repeats a type and a name takes the earlier one's place."""
    merged = list(tools)
    positions: dict[tuple[Any, Any], int] = {}
    for position, tool in enumerate(tools):
        if "name" in tool:
            positions.setdefault(_key(tool), position)
    for tool in added:
        position = len(merged)
        if "name" in tool:
            position = positions.setdefault(_key(tool), position)
        if position == len(merged):
            merged.append({})
        if tool["type"] == "namespace":
            tool = {**tool, "tools": merge(merged[position].get("tools", []), tool["tools"])}
        merged[position] = tool
    return merged


def _key(tool: JsonObject) -> tuple[Any, Any]:
    return tool["type"], tool["name"]


def _functions(tools: list[JsonObject]) -> Iterator[JsonObject]:
    """A built-in tool, such as web_search, gives none: vLLM does not offer it to the model."""
    for tool in tools:
        if tool["type"] == "function":
            yield tool
        elif tool["type"] == "custom":
            yield _function(tool["name"], tool.get("description"), _CUSTOM_SCHEMA)
        elif is_client_search(tool):
            description = tool.get("description") or _SEARCH_DESCRIPTION
            yield _function(SEARCH_NAME, description, tool.get("parameters") or _SEARCH_SCHEMA)
        elif tool["type"] == "namespace":
            for member in tool["tools"]:
                if member["type"] == "function":
                    yield {**member, "name": f"{label(tool['name'], 'tools')}__{member['name']}"}


def _function(name: str, description: Any, parameters: Any) -> JsonObject:
    return {"type": "function", "name": name, "description": description, "parameters": parameters}
