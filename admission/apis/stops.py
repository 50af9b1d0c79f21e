"""Say, in each API's own field, that an answer stopped at its output limit.

Ollama and llama.cpp call such an answer `completed` on the Responses API, and Ollama lets a tool
call hide the stop on the other two. Each `mark_` function changes a parsed reply or event in place.
"""

import re
from collections.abc import Callable

from admission.core.jsonbody import JsonObject, encode, object_or_empty

MarkStop = Callable[[JsonObject], None]

_DATA_LINE = re.compile(rb"(?m)^data: ?(\{.*\})")


def mark_chat(reply: JsonObject) -> None:
    choices = reply.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict) and choice.get("finish_reason") == "tool_calls":
            choice["finish_reason"] = "length"


def mark_message(reply: JsonObject) -> None:
    for holder in reply, reply.get("delta"):
        if isinstance(holder, dict) and holder.get("stop_reason") == "tool_use":
            holder["stop_reason"] = "max_tokens"


def mark_response(reply: JsonObject) -> None:
    response = reply
    if reply.get("type") == "response.completed" and isinstance(reply.get("response"), dict):
        reply["type"] = "response.incomplete"
        response = reply["response"]
    if response.get("status") == "completed":
        response["status"] = "incomplete"
        response["incomplete_details"] = {"reason": "max_output_tokens"}


def marked_reply(payload: bytes, mark_stop: MarkStop) -> bytes:
    """Give a JSON reply with its stop marked. One that says so already keeps its bytes."""
    reply = object_or_empty(payload)
    mark_stop(reply)
    if reply == object_or_empty(payload):
        return payload
    return encode(reply)


def marked_event(event: bytes, mark_stop: MarkStop) -> bytes:
    """Give one event of a stream with its stop marked."""
    found = _DATA_LINE.search(event)
    if not found:
        return event
    data = marked_reply(found[1], mark_stop)
    if data == found[1]:
        return event
    # The event's name repeats its type.
    name_line = event[: found.start(1)].replace(b"response.completed", b"response.incomplete")
    return name_line + data + event[found.end(1) :]
