"""The one way in which /tokenize cannot be made to render as the Responses route does.

Responses hands a template each past tool call as `{"name", "arguments"}`; /tokenize, like chat,
puts `arguments` first. Under a template that prints the call whole, that can differ by a token.
"""

import json
import re

from admission.counting.prompts import Chat

_OPENING = re.compile(r'\{\s*("arguments":\s*)')
_CLOSING = re.compile(r'(,\s*)("name":\s*"[^"]*")(?=\s*\})')
_DECODER = json.JSONDecoder()

_CALL = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": "{}"}}
# Shows whether a template prints calls whole.
PROBE = Chat(
    {
        "messages": [
            {"role": "user", "content": "Add."},
            {"role": "assistant", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "call12345", "content": "0"},
        ]
    }
)


def put_names_first(prompt: str) -> str:
    """Swap `arguments` and `name` in each call that a rendered prompt holds."""
    pieces = []
    copied_to = 0
    for opening in _OPENING.finditer(prompt):
        if opening.start() < copied_to:
            continue  # inside the arguments of the last call
        try:
            _, arguments_end = _DECODER.raw_decode(prompt, opening.end())
        except (ValueError, RecursionError):
            continue
        closing = _CLOSING.match(prompt, arguments_end)
        if closing is None:
            continue
        arguments_start = opening.start(1)
        comma, name = closing.groups()
        arguments = prompt[arguments_start:arguments_end]
        pieces += [prompt[copied_to:arguments_start], name, comma, arguments]
        copied_to = closing.end()
    return "".join(pieces) + prompt[copied_to:]
