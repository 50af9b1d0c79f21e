"""Tiny requests in the form that each coding agent sends, to find out what a model would not see.

They are judged before the agent starts. A refusal in the middle of a task would end it, since the
unread text stays in the agent's history.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from admission.apis.common import CHAT, MESSAGES, RESPONSES
from admission.core.api import Api
from admission.core.jsonbody import JsonObject


class Extra(Enum):
    """Something that an agent sends, and has a setting to do without."""

    IMAGES = auto()
    NAMESPACES = auto()
    # The latest turns, kept word for word after a summary of the rest. Two turns of the assistant's
    # then follow each other, and Ollama drops the calls of the second.
    KEPT_TURNS = auto()


@dataclass(frozen=True)
class Rehearsal:
    api: Api
    # The agent cannot work without sending requests like these.
    essentials: Sequence[JsonObject]
    extras: Mapping[Extra, JsonObject] = field(default_factory=dict)


# A black square of 64 pixels.
_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAIklEQVR42u3BAQ0AAADCoPdPbQ8HFAAAAAAAAAAAAAAA"
    "8G4wQAAB7OHIlwAAAABJRU5ErkJggg=="
)
_CALL_ID = "call12345"
_ARGUMENTS = '{"command": "ls"}'
_PARAMETERS = {
    "type": "object",
    "properties": {"command": {"type": "string", "description": "What to run."}},
}
_SHELL = {"name": "shell", "description": "Runs a command."}
_SHELL_FUNCTION = {**_SHELL, "parameters": _PARAMETERS}
_TASK = {"role": "user", "content": "List the files."}


def _codex() -> Rehearsal:
    instruction = {"role": "developer", "content": "Be careful."}
    remark = {"role": "assistant", "content": "I will look."}
    call = {"type": "function_call", "call_id": _CALL_ID, "name": "shell", "arguments": _ARGUMENTS}
    result = {"type": "function_call_output", "call_id": _CALL_ID, "output": "main.py"}
    image = {"type": "input_image", "detail": "auto", "image_url": f"data:image/png;base64,{_PNG}"}
    shell = {"type": "function", **_SHELL_FUNCTION}
    namespace = {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [shell]}

    def request(*items: JsonObject, tool: JsonObject = shell) -> JsonObject:
        return {"input": list(items), "tools": [tool], "max_output_tokens": 1}

    return Rehearsal(
        RESPONSES,
        essentials=[request(instruction, _TASK), request(_TASK, remark, call, result)],
        extras={
            Extra.NAMESPACES: request(_TASK, tool=namespace),
            Extra.IMAGES: request(_TASK, call, result | {"output": [image]}),
        },
    )


def _claude_code() -> Rehearsal:
    reminder = {"role": "system", "content": "Mind the date."}
    remark = {"type": "text", "text": "I will look."}
    call = {"type": "tool_use", "id": _CALL_ID, "name": "shell", "input": {"command": "ls"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": _PNG}}

    def request(*turns: JsonObject) -> JsonObject:
        tools = [{**_SHELL, "input_schema": _PARAMETERS}]
        return {"system": "Be careful.", "messages": list(turns), "tools": tools, "max_tokens": 1}

    def after_a_call(content: object) -> JsonObject:
        result = {"type": "tool_result", "tool_use_id": _CALL_ID, "content": content}
        calling: JsonObject = {"role": "assistant", "content": [remark, call]}
        return request(_TASK, calling, {"role": "user", "content": [result]})

    return Rehearsal(
        MESSAGES,
        essentials=[request(_TASK, reminder), after_a_call("main.py")],
        extras={Extra.IMAGES: after_a_call([image])},
    )


def _chatting(*, with_tools: bool) -> Rehearsal:
    instruction = {"role": "system", "content": "Be careful."}
    if not with_tools:
        return Rehearsal(CHAT, [{"messages": [instruction, _TASK], "max_tokens": 1}])
    function = {"name": "shell", "arguments": _ARGUMENTS}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    calling = {"role": "assistant", "content": "I will look.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": _CALL_ID, "content": "main.py"}
    rest = {"tools": [{"type": "function", "function": _SHELL_FUNCTION}], "max_tokens": 1}
    first_turn = {"messages": [instruction, _TASK], **rest}
    later_turn = {"messages": [instruction, _TASK, calling, result], **rest}
    summary = {"role": "assistant", "content": "So far, nothing."}
    after_a_summary = {"messages": [instruction, _TASK, summary, calling, result], **rest}
    return Rehearsal(CHAT, [first_turn, later_turn], {Extra.KEPT_TURNS: after_a_summary})


CODEX = _codex()
CLAUDE_CODE = _claude_code()
# opencode sends no image to a model unless its config says that the model can see.
OPENCODE = _chatting(with_tools=True)
AIDER = _chatting(with_tools=False)
