"""Requests shaped as Codex and Claude Code send them, and histories as the SDKs send them back."""

import json

import anthropic
from openai.types.chat import ChatCompletionMessage

_SHELL = {
    "type": "object",
    "properties": {"cmd": {"type": "string", "description": "The command to run."}},
    "required": ["cmd"],
    "additionalProperties": False,
}
_CACHED = {"cache_control": {"type": "ephemeral"}}
LS = {"type": "function", "name": "ls", "parameters": {"type": "object", "properties": {}}}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Find a tool.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
}


def _said(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    parts = [{"type": kind, "text": text} for text in texts]
    return {"type": "message", "role": role, "content": parts}


def codex(*, history=True, results=("Exit code: 0\nmain.py\n",)):
    shell = {"type": "function", "name": "exec_command", "description": "Runs it.", "strict": False}
    shell["parameters"] = _SHELL
    thought = [{"type": "reasoning_text", "text": "List the files first."}]
    later = []
    for number, result in enumerate(results, 1):
        call = {"name": "exec_command", "arguments": '{"cmd":"ls"}', "call_id": f"call_{number}"}
        reasoning = {"id": f"rs_{number}", "summary": [], "content": thought}
        later += [
            {"type": "reasoning", **reasoning, "encrypted_content": None},
            _said("assistant", "I will look."),
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": call["call_id"], "output": result},
        ]
    return {
        "model": "smol",
        "instructions": "You are a coding agent in a terminal.",
        "input": [
            _said("developer", "<permissions>read-only</permissions>", "<skills/>"),
            _said("user", "<environment_context><cwd>/repo</cwd></environment_context>"),
            _said("user", "What is in this folder?"),
            *(later if history else ()),
        ],
        "tools": [
            shell,
            {"type": "namespace", "name": "mcp__files", "description": "Files.", "tools": [LS]},
            SEARCH,
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199",
        "max_output_tokens": 1,
    }


def claude_code(results=("main.py\n",)):
    turns = [{"role": "user", "content": [_text("<system-reminder/>"), _text("What is here?")]}]
    for number, result in enumerate(results):
        blocks = [
            anthropic.types.ThinkingBlock(type="thinking", thinking="List them.", signature="s"),
            anthropic.types.TextBlock(type="text", text="I will look."),
            anthropic.types.ToolUseBlock(
                type="tool_use", id=f"toolu_{number}", name="Bash", input={"cmd": "ls"}
            ),
        ]
        answer = {"type": "tool_result", "tool_use_id": f"toolu_{number}", "is_error": False}
        turns.append({"role": "assistant", "content": [block.model_dump() for block in blocks]})
        turns.append({"role": "user", "content": [{**answer, "content": result, **_CACHED}]})
    return {
        "model": "smol",
        "system": [
            _text("x-anthropic-billing-header: cc_version=2.1; cch=00000;"),
            _text("You are a coding agent in a terminal.") | _CACHED,
        ],
        "messages": turns,
        "tools": [{"name": "Bash", "description": "Runs it.", "input_schema": _SHELL}],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "max_tokens": 1,
    }


def openai_agent(results=("main.py\n",)):
    messages = [
        {"role": "developer", "content": "You are a coding agent in a terminal."},
        {"role": "user", "name": "ada", "content": [_text("What is here?") | _CACHED]},
    ]
    for number, result in enumerate(results):
        function = {"name": "shell", "arguments": json.dumps({"cmd": "ls"})}
        call = {"id": f"call_{number}", "type": "function", "function": function, "index": 0}
        said = ChatCompletionMessage(role="assistant", annotations=[], tool_calls=[call])
        messages.append(said.model_dump())
        messages.append({"role": "tool", "tool_call_id": f"call_{number}", "content": result})
    return {
        "model": "smol",
        "messages": messages,
        "tools": [{"type": "function", "function": {"name": "shell", "parameters": _SHELL}}],
        "response_format": {"type": "text"},
        "reasoning_effort": "medium",
        "max_tokens": 1,
    }


def litellm_agent():
    """It marks the last tool for caching, and a call with no arguments comes back empty."""
    body = openai_agent()
    body["tools"][-1] |= _CACHED
    body["messages"][2]["tool_calls"][0]["function"]["arguments"] = ""
    body["messages"][2]["reasoning_content"] = "List the files first."
    return body


def claude_code_in_one_string():
    body = claude_code()
    return body | {"system": "\n".join(block["text"] for block in body["system"])}


def _text(text):
    return {"type": "text", "text": text}


# What vLLM 0.35 renders under data/probe-template.jinja. tests/real holds it to these numbers.
RENDERED = {
    "openai": ("/v1/chat/completions", openai_agent(), 164),
    "litellm": ("/v1/chat/completions", litellm_agent(), 175),
    "claude code": ("/v1/messages", claude_code(), 184),
}
