"""Requests on which a copy once differed from the server. Each must have the outcome beside it."""

from typing import NamedTuple

from tests.drift.judging import APIS

CHAT, RESPONSES, MESSAGES = APIS
_LONG = "word " * 300
_HI = {"role": "user", "content": "Hi"}
_SCHEMA = {"type": "object", "properties": {}}
_FUNCTION = {"type": "function", "name": "ls", "description": "Lists.", "parameters": _SCHEMA}
_CUSTOM = {"type": "custom", "name": "patch", "description": _LONG}
_NAMESPACE = {"type": "namespace", "name": "files", "description": "", "tools": [_CUSTOM]}
_SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds."}
_SEARCH |= {"parameters": _SCHEMA}
_CALL = {"type": "function_call", "call_id": "c", "name": "ls", "arguments": "{}"}
_OUTPUT = {"type": "function_call_output", "call_id": "c", "output": "a.txt"}


class Known(NamedTuple):
    name: str
    template: str
    path: str
    body: dict
    outcome: str


def _responses(*items, **fields):
    return {"input": [_HI, *items, _HI], **fields}


def _loading(*tools):
    search = {"call_id": "s", "execution": "client", "status": "completed"}
    call = {"type": "tool_search_call", "arguments": {}, **search}
    return call, {"type": "tool_search_output", "tools": list(tools), **search}


def _said(*texts):
    parts = [{"type": "output_text", "text": text, "annotations": []} for text in texts]
    return {"type": "message", "id": "m", "role": "assistant", "status": "completed"} | {
        "content": parts
    }


def _thought(*texts, summary=()):
    parts = [{"type": "reasoning_text", "text": text} for text in texts]
    summary = [{"type": "summary_text", "text": text} for text in summary]
    return {"type": "reasoning", "id": "r", "summary": summary, "content": parts}


def _in_mid_call(*items):
    return {"input": [_HI, *items, _CALL, _OUTPUT], "tools": [_FUNCTION]}


_AGENT_MESSAGE = {"type": "agent_message", "author": "/root/a", "recipient": "/root"}
_AGENT_MESSAGE |= {"content": [{"type": "input_text", "text": "It is done."}]}
_CHAT_TOOL = {"type": "function", "function": {"name": "ls", "parameters": _SCHEMA}}
_JSON_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}
_LATER_SYSTEM_TURN = [_HI, {"role": "assistant", "content": "Yes"}]
_LATER_SYSTEM_TURN += [{"role": "system", "content": "Be kind to all."}, _HI]

ON_VLLM = [
    Known(
        "only a built-in tool",
        "llama3_1",
        RESPONSES,
        {"input": "Hi", "tools": [{"type": "shell"}]},
        "exact",
    ),
    Known(
        "a custom tool in a namespace",
        "probe",
        RESPONSES,
        _responses(tools=[_NAMESPACE]),
        "inexact",
    ),
    Known(
        "a custom tool that a search loaded",
        "probe",
        RESPONSES,
        _responses(*_loading(_NAMESPACE), tools=[_SEARCH]),
        "inexact",
    ),
    Known(
        "reasoning in two parts", "gptoss", RESPONSES, _in_mid_call(_thought("So.", _LONG)), "exact"
    ),
    Known(
        "a later system turn that is skipped",
        "skips",
        MESSAGES,
        {"messages": _LATER_SYSTEM_TURN},
        "unread",
    ),
    Known(
        "an output schema",
        "gptoss",
        CHAT,
        {"messages": [_HI], "response_format": _JSON_SCHEMA},
        "exact",
    ),
    Known(
        "an answer in two parts", "gptoss", RESPONSES, _responses(_said("One.", "Two.")), "exact"
    ),
    Known("a message from an agent", "probe", RESPONSES, _responses(_AGENT_MESSAGE), "exact"),
    Known(
        "tools that are switched off",
        "probe",
        CHAT,
        {"messages": [_HI], "tools": [_CHAT_TOOL], "tool_choice": "none"},
        "exact",
    ),
    Known(
        "a tool that a search loaded",
        "glm5_3",
        RESPONSES,
        _responses(*_loading(_FUNCTION), tools=[_SEARCH, _FUNCTION | {"defer_loading": True}]),
        "inexact",
    ),
    Known(
        "a null for the template",
        "qwen3",
        RESPONSES,
        _responses(chat_template_kwargs={"enable_thinking": None}),
        "inexact",
    ),
    Known("text before a call", "gptoss", RESPONSES, _in_mid_call(_said("I will look.")), "exact"),
    Known(
        "a summary of reasoning",
        "gptoss",
        RESPONSES,
        _in_mid_call(_thought(summary=[_LONG])),
        "exact",
    ),
]

_WEB_SEARCH = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "pumps"}},
    {"type": "web_search_tool_result", "tool_use_id": "s"}
    | {"content": [{"type": "web_search_result", "title": "Pumps", "url": "https://a.example"}]},
]
AFTER_A_WEB_SEARCH = {"messages": [_HI, {"role": "assistant", "content": _WEB_SEARCH}, _HI]}
