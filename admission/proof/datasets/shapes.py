"""Tell which API a request's body is for, and restate the formats that no server takes."""

import itertools
import json
from typing import Any

from admission.apis.reading import in_the_form_of
from admission.core.errors import invalid
from admission.core.jsonbody import JsonObject
from admission.counting.readers.scoring import RERANK_SHAPE, SCORE_SHAPES

CHAT = "/v1/chat/completions"
_ANTHROPIC_FIELDS = {"system", "stop_sequences", "output_config", "anthropic_version"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "image", "document")
_RESPONSES_FIELDS = {
    "instructions",
    "max_output_tokens",
    "tools",
    "reasoning",
    "truncation",
    "store",
}
_EMBEDDINGS_FIELDS = {"encoding_format", "dimensions"}
# A row with any of these is a request, or is in another format.
_NOT_ALPACA = {
    "messages",
    "prompt",
    "texts",
    "state",
    "questions",
    "body",
    "params",
    "request",
    "modelInput",
    "conversations",
    "conversation",
    "contents",
    *(documents for _, documents in (RERANK_SHAPE, *SCORE_SHAPES)),
    *_EMBEDDINGS_FIELDS,
    *(_RESPONSES_FIELDS - {"tools", "reasoning"}),
}
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
# A body that has all of some fields is for this route.
_PATH_OF_FIELDS: dict[tuple[str, ...], str] = {
    ("prompt",): "/v1/completions",
    RERANK_SHAPE: "/rerank",
    **dict.fromkeys(SCORE_SHAPES, "/score"),
    ("texts",): "/v2/embed",
}


def path_of(body: JsonObject) -> str:
    """Tell a body's route from its fields, or raise."""
    has_only_a_state = "state" in body and not body.keys() & {"messages", "prompt"}
    if "questions" in body or has_only_a_state:
        return "/v1/decisions" if "input" in body else "/v1/systemone"
    if "messages" in body:
        return _messages_path(body)
    for fields, path in _PATH_OF_FIELDS.items():
        if all(field in body for field in fields):
            return path
    if "input" not in body:
        raise invalid(
            f"The row has no `messages`, `prompt`, `input` or `state`, only {field_names(body)}. "
            f'Say how to make a prompt of it, as in --template "Read: {{context}}".'
            f"{nested_rows_hint(body)}"
        )
    if body.keys() & _RESPONSES_FIELDS or _objects(body["input"]):
        return "/v1/responses"
    if body.keys() & _EMBEDDINGS_FIELDS or isinstance(body["input"], list):
        return "/v1/embeddings"
    raise invalid("A bare `input` suits /v1/responses and /v1/embeddings; choose with --route.")


def is_alpaca(row: JsonObject) -> bool:
    """Whether a row is Alpaca's. Beside a request's fields, an `instruction` is only a note."""
    is_plain = isinstance(row.get("input"), str | None) and not row.keys() & _NOT_ALPACA
    return "instruction" in row and is_plain


def field_names(row: JsonObject) -> str:
    return ", ".join(f"`{name[:60]}`" for name in list(row)[:20]) or "no field"


def nested_rows_hint(row: JsonObject) -> str:
    """Suggest --rows, if a row has a list of objects inside."""
    steps = []
    while key := next((key for key, value in row.items() if _objects(value)), None):
        steps.append(key[:60])
        row = _objects(row[key])[0]
    if not steps:
        return ""
    return f" If the rows are nested in it, give --rows {'.'.join(steps[:3])}."


def restated(body: JsonObject) -> JsonObject:
    """Give a ShareGPT, Alpaca or Gemini conversation as a chat, and anything else as it is."""
    if isinstance(body.get("tools"), str):
        body = body | {"tools": _tools_in(body["tools"])}
    if "messages" in body:
        return body
    if is_alpaca(body) and body.keys() & {"system", "history"}:
        with in_the_form_of("Alpaca", "history"):
            body = _alpaca_as_sharegpt(dict(body))
    for field in "conversations", "conversation":
        if _objects(body.get(field)):
            with in_the_form_of("ShareGPT", field):
                return _sharegpt_as_chat(dict(body), field)
    if _objects(body.get("contents")):
        with in_the_form_of("Gemini", "contents"):
            return _gemini_as_chat(dict(body))
    return body


def _alpaca_as_sharegpt(row: JsonObject) -> JsonObject:
    texts = [text for pair in row.pop("history", None) or () for text in pair]
    last_parts = row.pop("instruction"), row.pop("input", None)
    texts.append("\n\n".join(part for part in last_parts if part))
    speakers = itertools.cycle(("human", "gpt"))
    row["conversations"] = [{"from": next(speakers), "value": text} for text in texts]
    return row


def _sharegpt_as_chat(row: JsonObject, field: str) -> JsonObject:
    turns = row.pop(field)
    if row.get("system"):
        turns = [{"from": "system", "value": row.pop("system")}, *turns]
    row["messages"] = [_turn(turn) for turn in turns]
    return row


def _gemini_as_chat(row: JsonObject) -> JsonObject:
    turns = row.pop("contents")
    system = row.pop("systemInstruction", None) or row.pop("system_instruction", None)
    if system:
        turns = [{**system, "role": "system"}, *turns]
    row["messages"] = [_gemini_turn(turn) for turn in turns]
    return row


def _tools_in(text: str) -> list[Any]:
    """Parse tools. Data sets keep them as JSON in a string, and often as bare functions."""
    try:
        tools = json.loads(text or "[]")
    except (ValueError, RecursionError):
        raise invalid("`tools` is a string that is not JSON.", "tools") from None
    if not isinstance(tools, list):
        tools = [tools]
    return [_as_tool(tool) for tool in tools]


def _as_tool(tool: Any) -> Any:
    is_bare_function = isinstance(tool, dict) and not tool.keys() & {"type", "input_schema"}
    if is_bare_function:
        return {"type": "function", "function": tool}
    return tool


def _turn(turn: JsonObject) -> JsonObject:
    role = turn["from"] if "from" in turn else turn["role"]
    return {"role": _ROLES.get(role, role), "content": turn.get("value", turn.get("content"))}


def _gemini_turn(turn: JsonObject) -> JsonObject:
    parts = turn["parts"] if isinstance(turn["parts"], list) else [turn["parts"]]
    if any("text" not in part for part in parts):
        raise invalid("Only the text parts of a Gemini request can be counted.", "contents")
    content = [{"type": "text", "text": part["text"]} for part in parts]
    return _turn({"role": turn.get("role", "user"), "content": content})


def _messages_path(body: JsonObject) -> str:
    messages = body["messages"]
    if isinstance(messages, list) and messages and isinstance(messages[0], list):
        return f"{CHAT}/batch"
    blocks = [block for message in _objects(messages) for block in _objects(message.get("content"))]
    anthropic = (
        body.keys() & _ANTHROPIC_FIELDS
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return "/v1/messages" if anthropic else CHAT


def _objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
