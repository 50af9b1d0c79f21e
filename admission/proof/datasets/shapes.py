"""Tell which API a request's body is for, and restate the formats that no server takes."""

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
_NOT_ALPACA = {
    *("messages", "prompt", "texts", "state", "questions", "body", "params", "request"),
    *("modelInput", "conversations", "conversation", "contents"),
    *(shape[-1] for shape in (RERANK_SHAPE, *SCORE_SHAPES)),
    *_EMBEDDINGS_FIELDS,
    *_RESPONSES_FIELDS - {"tools", "reasoning"},
}
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    "observation": "tool",
}


def path_of(body: JsonObject) -> str:
    if "questions" in body or ("state" in body and not body.keys() & {"messages", "prompt"}):
        return "/v1/decisions" if "input" in body else "/v1/systemone"
    if "messages" in body:
        return _messages_path(body)
    for shape, path in (
        (("prompt",), "/v1/completions"),
        (RERANK_SHAPE, "/rerank"),
        *((shape, "/score") for shape in SCORE_SHAPES),
        (("texts",), "/v2/embed"),
    ):
        if body.keys() >= set(shape):
            return path
    if "input" not in body:
        raise invalid(
            f"The row has no `messages`, `prompt`, `input` or `state`, only {field_names(body)}. "
            f'Say how to make a prompt of it, as in --template "Read: {{context}}".'
            f"{nested_rows_hint(body)}"
        )
    given = body["input"]
    if body.keys() & _RESPONSES_FIELDS or _objects(given):
        return "/v1/responses"
    if body.keys() & _EMBEDDINGS_FIELDS or isinstance(given, list):
        return "/v1/embeddings"
    raise invalid("A bare `input` suits /v1/responses and /v1/embeddings; choose with --route.")


def is_alpaca(row: JsonObject) -> bool:
    """An `instruction` beside the fields of a request, or of another format, is only a note."""
    is_plain = isinstance(row.get("input"), str | None) and not row.keys() & _NOT_ALPACA
    return "instruction" in row and is_plain


def field_names(row: JsonObject) -> str:
    return ", ".join(f"`{name[:60]}`" for name in list(row)[:20]) or "no field"


def nested_rows_hint(row: JsonObject) -> str:
    steps = []
    while key := next((key for key, value in row.items() if _objects(value)), None):
        steps.append(key[:60])
        row = _objects(row[key])[0]
    return f" If the rows are nested in it, give --rows {'.'.join(steps[:3])}." if steps else ""


def restated(body: JsonObject) -> JsonObject:
    """A ShareGPT, Alpaca or Gemini conversation as a chat, and anything else as it is."""
    if isinstance(body.get("tools"), str):
        body = body | {"tools": _tools_in(body["tools"])}
    if "messages" in body:
        return body
    if is_alpaca(body) and body.keys() & {"system", "history"}:
        rest = dict(body)
        with in_the_form_of("Alpaca", "history"):
            asked = "\n\n".join(filter(None, (rest.pop("instruction"), rest.pop("input", None))))
            said = [*(text for pair in rest.pop("history", None) or () for text in pair), asked]
        turns = [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(said)]
        body = rest | {"conversations": turns}
    if field := next(
        (name for name in ("conversations", "conversation") if _objects(body.get(name))), ""
    ):
        rest = dict(body)
        with in_the_form_of("ShareGPT", field):
            system = [{"from": "system", "value": rest.pop("system")}] if rest.get("system") else []
            turns = [*system, *rest.pop(field)]
            return rest | {"messages": [_turn(turn) for turn in turns]}
    if _objects(body.get("contents")):
        rest = dict(body)
        with in_the_form_of("Gemini", "contents"):
            told = rest.pop("systemInstruction", None) or rest.pop("system_instruction", None)
            turns = [*([{**told, "role": "system"}] if told else ()), *rest.pop("contents")]
            return rest | {"messages": [_gemini_turn(turn) for turn in turns]}
    return body


def _tools_in(text: str) -> list[Any]:
    """Data sets keep them as JSON in a string, and often as bare functions."""
    try:
        tools = json.loads(text or "[]")
    except (ValueError, RecursionError):
        raise invalid("`tools` is a string that is not JSON.", "tools") from None
    return [
        {"type": "function", "function": one}
        if isinstance(one, dict) and not one.keys() & {"type", "input_schema"}
        else one
        for one in (tools if isinstance(tools, list) else [tools])
    ]


def _turn(turn: JsonObject) -> JsonObject:
    role = turn["from"] if "from" in turn else turn["role"]
    return {"role": _ROLES.get(role, role), "content": turn.get("value", turn.get("content"))}


def _gemini_turn(turn: JsonObject) -> JsonObject:
    parts = turn["parts"] if isinstance(turn["parts"], list) else [turn["parts"]]
    if any("text" not in part for part in parts):
        raise invalid("Only the text parts of a Gemini request can be counted.", "contents")
    said = [{"type": "text", "text": part["text"]} for part in parts]
    return _turn({"role": turn.get("role", "user"), "content": said})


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
