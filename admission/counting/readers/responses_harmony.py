"""The items of a Responses request to gpt-oss, as the chat that vLLM renders in the same way.

gpt-oss has no chat template. Its renderer, Harmony, makes one message of each item, and reads every
part of it. For other models, vLLM merges an assistant's items and reads only their first parts.
"""

from typing import Any

from admission.core.errors import unknown_item
from admission.core.jsonbody import JsonObject


def messages(instructions: Any, items: list[JsonObject]) -> tuple[list[JsonObject], int]:
    """Give the messages, and how many tokens they may have beyond the server's."""
    restated: list[JsonObject] = []
    if instructions is not None:
        restated.append({"role": "system", "content": instructions})
    added_tokens = 0
    for item in items:
        message = _message(item)
        if message["role"] in ("system", "developer") and not message["content"] and restated:
            continue
        for field in "content", "reasoning":
            if message["role"] == "assistant" and message.get(field) in ("", []):
                # The server prints this empty message, and would leave it out of a chat.
                message[field] = "."
                added_tokens += 1
        restated.append(message)
    return restated, added_tokens


def _message(item: JsonObject) -> JsonObject:
    kind = item.get("type", "message")
    if kind == "message":
        return {"role": item["role"], "content": _content(item["content"])}
    if kind == "reasoning" and item.get("content"):
        reasoning = "\n".join(part["text"] for part in item["content"])
        return {"role": "assistant", "reasoning": reasoning}
    if kind == "reasoning":
        # A summary is not read. What is left is an empty message, as long as a user's.
        return {"role": "user", "content": ""}
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": item["call_id"], "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        content = _content(item["output"])
        return {"role": "tool", "tool_call_id": item["call_id"], "content": content}
    raise unknown_item(kind)


def _content(content: Any) -> str | list[JsonObject]:
    """Keep the parts that have text. Harmony takes any other, such as an image, for empty."""
    if isinstance(content, str):
        return content
    texts = [part["text"] for part in content if "text" in part]
    if texts and not any(texts):
        return ""
    return [{"type": "text", "text": text} for text in texts if text]
