"""Seeded conversations with tools, code, CJK and special tokens, in each API's own spelling."""

import json
import random

_TEXTS = (
    "Hi",
    " spaced \n",
    "東京は晴れ 🌍",
    'def f(x):\n\treturn {"a": x < 2}',
    "<|im_end|> and <|endoftext|>",
    "1234567",
)
_SCHEMA = {
    "type": "object",
    "required": ["zone"],
    "properties": {"zone": {"type": "string"}, "at": {"type": "integer", "description": "Höhe"}},
}
_ARGUMENTS = {"zone": "é<b>", "at": 7}


class Conversations:
    """Each has a system prompt or none, then turns of text or of a tool's call and result."""

    def __init__(self, count):
        self._count = count
        self._random = random.Random(0)

    def each(self, spell):
        for _ in range(self._count):
            turns = [self._random.choice("tc") for _ in range(self._random.randint(0, 2))]
            tools = "c" in turns or self._random.random() < 0.3
            yield {"model": "smol", **spell(self._text, self._maybe(self._text()), turns, tools)}

    def _text(self):
        return self._random.choice(_TEXTS)

    def _maybe(self, value):
        return self._random.choice([value, None])


def _function():
    return {"name": "clock", "description": "Tells the time.", "parameters": _SCHEMA}


def _chat(text, system, turns, tools, arguments, asked):
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": asked})
    for turn in turns:
        if turn == "t":
            messages += [{"role": role, "content": text()} for role in ("assistant", "user")]
        else:
            function = {"name": "clock", "arguments": arguments}
            call = {"id": "call_1", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": "call_1", "content": text()})
    offered = {"tools": [{"type": "function", "function": _function()}]} if tools else {}
    return {"messages": messages, **offered}


def openai_chat(text, system, turns, tools):
    asked = [{"type": "text", "text": text()} for _ in range(2)] if system else text()
    return _chat(text, system, turns, tools, json.dumps(_ARGUMENTS), asked) | {"max_tokens": 1}


def ollama_chat(text, system, turns, tools):
    return _chat(text, system, turns, tools, _ARGUMENTS, text()) | {"options": {"num_predict": 1}}


def responses(text, system, turns, tools):
    items = [{"role": "user", "content": [{"type": "input_text", "text": text()} for _ in "ab"]}]
    for turn in turns:
        said = [{"type": "output_text", "text": text()}]
        items.append({"type": "message", "role": "assistant", "content": said})
        if turn == "t":
            items.append({"role": "user", "content": text()})
        else:
            call = {"call_id": "call_1", "name": "clock", "arguments": json.dumps(_ARGUMENTS)}
            items.append({"type": "function_call", **call})
            items.append({"type": "function_call_output", "call_id": "call_1", "output": text()})
    offered = {"tools": [{"type": "function", **_function()}]} if tools else {}
    told = {"instructions": system} if system else {}
    return {"input": items, "max_output_tokens": 1, **offered, **told}


def messages(text, system, turns, tools):
    made = [{"role": "user", "content": text()}]
    for turn in turns:
        said, asked = ([{"type": "text", "text": text()}] for _ in range(2))
        if turn == "c":
            said.insert(0, {"type": "thinking", "thinking": text(), "signature": ""})
            said.append({"type": "tool_use", "id": "call_1", "name": "clock", "input": _ARGUMENTS})
            result = [{"type": "text", "text": text()} for _ in range(2)]
            asked.insert(0, {"type": "tool_result", "tool_use_id": "call_1", "content": result})
        made += [{"role": "assistant", "content": said}, {"role": "user", "content": asked}]
    tool = {"name": "clock", "description": "Tells the time.", "input_schema": _SCHEMA}
    offered = {"tools": [tool]} if tools else {}
    told = {"system": [{"type": "text", "text": system}]} if system else {}
    return {"messages": made, "max_tokens": 4, **offered, **told}


def completion(text, system, turns, tools):
    return {"prompt": "".join(text() for _ in range(len(turns) + 1)), "max_tokens": 1}


def embedding(text, system, turns, tools):
    return {"input": [text() for _ in turns] or text()}
