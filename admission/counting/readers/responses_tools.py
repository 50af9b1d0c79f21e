"""The tools of a Responses request, as the functions that vLLM shows the model."""

import json
import re
from collections.abc import Iterator
from typing import Any

from admission.apis.reading import label
from admission.core.errors import uncountable
from admission.core.jsonbody import JsonObject

SEARCH_NAME = "tool_search"
CLIENT_TYPES = ("function", "custom", "namespace", "tool_search")
# The tools that OpenAI runs itself. vLLM shows the model none of these, except with gpt-oss.
_BUILT_IN_TYPE = re.compile(
    r"web_search\w*|file_search|computer\w*|code_interpreter|container|mcp|image_generation"
    r"|local_shell|shell|apply_patch|programmatic_tool_calling"
)
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")
# The order in which a tool that a search loaded is printed.
_LOADED_FIELDS = ("name", "parameters", "type", "allowed_callers", "description", "output_schema")


def _one_string(name: str, description: str) -> JsonObject:
    properties = {name: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [name]}


# vLLM has wording of its own for these four. Ours is longer, so the count is an upper bound.
_CUSTOM_SCHEMA = {
    **_one_string("input", "Whatever text the model wishes to hand over, in no particular format."),
    "additionalProperties": False,
}
_BEFORE_A_GRAMMAR = (
    "Whatever is passed in the `input` argument has to follow the {} grammar here:\n"
)
_SEARCH_SCHEMA = _one_string("query", "The words that describe the tool which is being looked for.")
_SEARCH_DESCRIPTION = (
    "Looks among the tools that have not been loaded so far, and loads any that fit."
)


def is_client_search(tool: JsonObject) -> bool:
    """Whether it is a search for tools that the client runs, and not the server."""
    return bool(tool["type"] == "tool_search" and tool.get("execution") == "client")


def check_known(tools: list[JsonObject]) -> None:
    """Raise for a type of tool that has no rule here, and that the server may show the model."""
    for tool in tools:
        kind = tool["type"]
        if kind == "namespace":
            check_known(tool["tools"])
        elif kind not in CLIENT_TYPES and not _BUILT_IN_TYPE.fullmatch(kind):
            raise uncountable("tools", f"tools of type {kind[:50]!r} have no known rendering")


def has_newer_custom_tool(tools: list[JsonObject]) -> bool:
    """Whether a custom tool is in a namespace, or has a field that only later releases read."""
    for tool in tools:
        if tool["type"] == "custom" and (tool.get("defer_loading") is not None or _grammar(tool)):
            return True
        members = tool["tools"] if tool["type"] == "namespace" else []
        if any(member["type"] == "custom" for member in members):
            return True
    return False


def with_only_older_custom_tools(tools: list[JsonObject]) -> list[JsonObject]:
    """Leave out what a release before 0.36 ignores of custom tools."""
    kept = []
    for tool in tools:
        if tool["type"] == "custom":
            tool = tool | {"format": None, "defer_loading": None}
        elif tool["type"] == "namespace":
            functions = [member for member in tool["tools"] if member["type"] == "function"]
            tool = tool | {"tools": functions}
        kept.append(tool)
    return kept


def count_worded_by_vllm(tools: list[JsonObject]) -> int:
    """Give the number of tools for which vLLM shows the model words of its own."""
    count = 0
    for tool in tools:
        is_described = tool.get("description") and tool.get("parameters")
        if tool["type"] == "namespace":
            count += count_worded_by_vllm(tool["tools"])
        elif tool["type"] == "custom" or (is_client_search(tool) and not is_described):
            count += 1
    return count


def count_unknown_fields(loaded: list[JsonObject]) -> int:
    """Give the number of fields of loaded tools that vLLM may print under another name."""
    known = {*_LOADED_FIELDS, *_FUNCTION_FIELDS}
    return sum(len(function.keys() - known) for function in _functions(loaded))


def names_shown(tools: list[JsonObject]) -> set[str]:
    """Give the names by which the model knows some tools."""
    return {function["name"] for function in _functions(tools)}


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
            yield _custom_as_function(tool)
        elif is_client_search(tool):
            description = tool.get("description") or _SEARCH_DESCRIPTION
            yield _function(SEARCH_NAME, description, tool.get("parameters") or _SEARCH_SCHEMA)
        elif tool["type"] == "namespace":
            for member in _functions(tool["tools"]):
                yield {**member, "name": f"{label(tool['name'], 'tools')}__{member['name']}"}


def _custom_as_function(tool: JsonObject) -> JsonObject:
    description = tool.get("description")
    if grammar := _grammar(tool):
        grammar_text = _BEFORE_A_GRAMMAR.format(grammar["syntax"]) + grammar["definition"]
        description = f"{description}\n\n{grammar_text}" if description else grammar_text
    function = _function(tool["name"], description, _CUSTOM_SCHEMA)
    return function | {"defer_loading": tool.get("defer_loading")}


def _grammar(tool: JsonObject) -> JsonObject | None:
    form = tool.get("format") or {}
    return form if form.get("type") == "grammar" else None


def _function(name: str, description: Any, parameters: Any) -> JsonObject:
    return {"type": "function", "name": name, "description": description, "parameters": parameters}
