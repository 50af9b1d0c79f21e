"""/v1/responses, restated as the chat request that vLLM makes of it."""

import json
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from admission.apis.conversations import responses_input
from admission.apis.reading import in_the_form_of, integer, objects
from admission.core.count import Slack
from admission.core.errors import invalid, uncountable, unknown_item
from admission.core.inputs import Truncation
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk
from admission.counting.prompts import Chat
from admission.counting.readers import responses_harmony, responses_tools
from admission.counting.readers.chat import chat_prompt

_SHARED_WITH_CHAT = ("chat_template_kwargs", "media_io_kwargs", "mm_processor_kwargs")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
# How much shorter than ours the server's own wording of a tool may be.
_GUESSED_TOOL_TOKENS = 32
# What a template may add or leave out for one of its arguments.
_TOKENS_FOR_AN_ARGUMENT = 64
# What it may print for an empty list of tools.
_TOKENS_FOR_NO_TOOLS = 256
_RENAMED = {"messages": "input", "reasoning_effort": "reasoning.effort"}


@dataclass(frozen=True)
class Support:
    """What a server makes of the newer parts of the API. None means that it is not known."""

    custom_tools: bool = True
    # Tool search, and `additional_tools` items.
    tool_search: bool | None = None
    # `agent_message` items, and a custom tool's namespace and grammar.
    multi_agent: bool | None = None
    # It serves gpt-oss, for which it has another translation, and may run a built-in tool itself.
    is_harmony: bool = False


class Copy(NamedTuple):
    """The chat that stands for a request."""

    chat: Chat
    # Set if some part of the request could only be guessed at.
    slack: Slack | None


def read(body: JsonObject, support: Support = Support()) -> Job[Chat]:
    """Read a request, for a release with some support for the newer parts."""
    job = read_all_but_the_prompt(body, support)
    chat, slack = restate(body, support)
    return replace(job, prompts=[chat], slack=slack)


def read_all_but_the_prompt(body: JsonObject, support: Support) -> Job[Chat]:
    """Read a request's limits. It raises if not even the server could count the request."""
    for item in responses_input(body):
        is_a_search = item.get("type") in ("tool_search_call", "tool_search_output")
        if is_a_search and item.get("call_id") is None and item.get("id") is None:
            raise uncountable("input", "a tool search with no `call_id` is given a random one")
    if support.is_harmony:
        with in_the_form_of("Responses", "tools"):
            if any(tool["type"] not in responses_tools.CLIENT_TYPES for tool in _tools_of(body)):
                raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
    floor = integer(body, "min_tokens") or 0
    output = OutputAsk("max_output_tokens", integer(body, "max_output_tokens"), floor=floor)
    job: Job[Chat] = Job((), "input", output, model=body.get("model"), renamed=_RENAMED)
    # A null means "auto" to vLLM.
    if body.get("truncation", "disabled") == "disabled":
        return job
    truncation = Truncation("truncation", keep=-1)
    return replace(job, truncation=truncation, switches_to_disable={"truncation": "disabled"})


def restate(body: JsonObject, support: Support) -> Copy:
    """Make the copy. It raises `uncountable` for a part that has no rule here."""
    with in_the_form_of("Responses", "input"):
        items, tools = _settle_tools(responses_input(body), _tools_of(body), support)
        items = [_settle_item(item, support) for item in items]
        options = _options(body, items, tools)
        if support.is_harmony:
            messages, guessed_tokens = responses_harmony.messages(body.get("instructions"), items)
        else:
            messages = _messages(body.get("instructions"), items)
            guessed_tokens = _tokens_that_depend_on_the_template(body, items, tools)
            if (tools or body.get("tools")) and not options["tools"]:
                options = _with_an_empty_list_of_tools(options)
                if body.get("tool_choice") == "none":  # a flag of the server's may drop the list
                    guessed_tokens += _TOKENS_FOR_NO_TOOLS
        if not messages:
            raise invalid("`input` must not be empty.", "input")
        chat = chat_prompt(messages, options)
        worded_tools = responses_tools.count_worded_by_vllm(tools + _loaded_tools(items))
    if any("tool_calls" in message for message in messages) and not support.is_harmony:
        chat = replace(chat, names_first=True)
    if not worded_tools and not guessed_tokens:
        return Copy(chat, None)
    return Copy(chat, Slack(worded_tools * _GUESSED_TOOL_TOKENS + guessed_tokens, guessed_tokens))


def _with_an_empty_list_of_tools(options: JsonObject) -> JsonObject:
    """Some templates tell that from no list, and /tokenize takes one only as an argument."""
    arguments = options["chat_template_kwargs"] or {}
    return options | {"chat_template_kwargs": {"tools": [], **arguments}}


def _tools_of(body: JsonObject) -> list[JsonObject]:
    return objects(body["tools"], "tools") if body.get("tools") else []


def _loaded_tools(items: list[JsonObject]) -> list[JsonObject]:
    searches = [item for item in items if item.get("type") == "tool_search_output"]
    return [tool for search in searches for tool in search["tools"]]


def _tokens_that_depend_on_the_template(
    body: JsonObject, items: list[JsonObject], tools: list[JsonObject]
) -> int:
    """Bound what this route may hand to a template, and /tokenize cannot be made to."""
    tokens = 0
    # /tokenize drops an argument with one of these values.
    arguments = body.get("chat_template_kwargs") or {}
    if any(value in (None, "auto") for value in arguments.values()):
        tokens += _TOKENS_FOR_AN_ARGUMENT
    # Some templates print a declared tool that a search has loaded in a form of their own.
    declared = responses_tools.names_shown(tools)
    loaded = _loaded_tools(items)
    tokens += responses_tools.count_unknown_fields(loaded) * _TOKENS_FOR_AN_ARGUMENT
    if declared & responses_tools.names_shown(loaded):
        tokens += len(json.dumps([tools, loaded]))  # a token has at least one character
    return tokens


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
            raise _depends_on_the_release("input", "`additional_tools`")
        else:  # an earlier release takes it for a message with nothing in it
            kept.append({"role": item["role"], "content": []})
    if support.tool_search is None and any(map(responses_tools.is_client_search, tools)):
        raise _depends_on_the_release("tools", "`tool_search`")
    ignored_kinds = set()
    if not support.tool_search:
        ignored_kinds.add("tool_search")
    if not support.custom_tools:
        ignored_kinds.add("custom")
    tools = [tool for tool in tools if tool["type"] not in ignored_kinds]
    return kept, _as_the_release_reads(tools, support)


def _as_the_release_reads(tools: list[JsonObject], support: Support) -> list[JsonObject]:
    responses_tools.check_known(tools)
    if support.multi_agent or not responses_tools.has_newer_custom_tool(tools):
        return tools
    if support.multi_agent is None:
        raise _depends_on_the_release("tools", "a custom tool's namespace or grammar")
    return responses_tools.with_only_older_custom_tools(tools)


def _settle_item(item: JsonObject, support: Support) -> JsonObject:
    """Give an item as this release reads it."""
    kind = item.get("type")
    if kind == "tool_search_output":
        return item | {"tools": _as_the_release_reads(item["tools"], support)}
    if kind == "custom_tool_call" and not support.multi_agent:
        return item | {"namespace": None}
    if kind == "agent_message" and support.multi_agent:
        return {"role": "user", "content": _with_texts_joined(item["content"])}
    return item


def _with_texts_joined(parts: list[JsonObject]) -> list[JsonObject]:
    """Join the texts of an `agent_message` that stand together. None is in truth encrypted."""
    joined: list[JsonObject] = []
    for is_image, run in groupby(parts, lambda part: part["type"] == "input_image"):
        if is_image:
            joined += run
        else:
            texts = [part["text"] if "text" in part else part["encrypted_content"] for part in run]
            joined.append({"type": "input_text", "text": "".join(texts)})
    return joined


def _depends_on_the_release(param: str, what: str) -> Exception:
    return uncountable(param, f"{what} depends on the release, which is not known")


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
            raise unknown_item(kind)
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
    if item["type"] == "tool_search_call":
        name = responses_tools.SEARCH_NAME
    elif item.get("namespace"):
        name = f"{item['namespace']}__{item['name']}"
    else:
        name = item["name"]

    if item["type"] == "function_call":
        arguments = item["arguments"]
    elif item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
    elif isinstance(item.get("arguments"), str):
        arguments = item["arguments"]
    else:
        arguments = json.dumps(item.get("arguments") or {}, ensure_ascii=False)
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
