"""A digest of each prompt in a request, by which a record can be known again without its text.

Ledgers store these, so what this module computes for a given body must never change.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from admission.core.jsonbody import JsonObject

# Marks a prompt that was sent as token ids.
IDS = "ids:"
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))
_QUERIES = ("query", "queries", "data_1", "text_1")
_DOCUMENTS = ("documents", "items", "data_2", "text_2")
_PROMPTS = ("messages", "prompt", "input", "texts", "inputs", "content", "images")
# The requests themselves are refused above this many prompts.
_MOST = 16384


def fingerprints(body: JsonObject, fields: Iterable[str]) -> list[str]:
    """One for each prompt. `fields` are those that the model reads, so no other can matter."""
    content = {name: body[name] for name in fields if body.get(name) not in (None, [])}
    if "questions" in content:
        asked = content.pop("questions")
        return _sharing(content, list(asked.values()) if isinstance(asked, dict) else _each(asked))
    if query := next((name for name in _QUERIES if name in content), None):
        queries = _each(content.pop(query))
        documents = _each(next((content.pop(name) for name in _DOCUMENTS if name in content), None))
        head = _of_json(content)
        heads = [_of_json([head, one]) for one in queries]
        return [_of_json([heads[at % len(heads)], one]) for at, one in enumerate(documents)]
    if not (field := next((name for name in _PROMPTS if name in content), None)):
        return []
    prompts = _prompts(content.pop(field))
    # What they share is digested once, since there may be thousands of them.
    told = [_text(content.pop(name)) for name in ("instructions", "system") if name in content]
    around = _of_json([told, content]) if told or content else None
    return [_of_prompt(prompt, around) for prompt in prompts]


def plain_text(body: JsonObject, fields: Iterable[str]) -> str | None:
    """The request's one prompt, if that is a text with nothing around it."""
    content = {name: body[name] for name in fields if body.get(name) not in (None, [])}
    if len(content) != 1 or len(prompts := _prompts(*content.values())) != 1:
        return None
    plain = _plain(prompts[0])
    return plain if isinstance(plain, str) else None


def of_ids(ids: Sequence[Any]) -> str:
    return IDS + _of_json(ids)


def of_bytes(raw: bytes) -> str:
    """For a body in which no prompt could be found."""
    return _digest(b"b", raw)


def _each(value: Any) -> list[Any]:
    return value[:_MOST] if isinstance(value, list) and value else [value]


def _prompts(value: Any) -> list[Any]:
    """A list is of several prompts, unless it is of token ids or of a conversation's turns."""
    is_one = isinstance(value, list) and not isinstance(value[0], str | list)
    return [value] if is_one else _each(value)


def _sharing(shared: JsonObject, parts: list[Any]) -> list[str]:
    head = _of_json(shared)
    return [_of_json([head, part]) for part in parts[:_MOST]]


def _of_prompt(prompt: Any, around: str | None) -> str:
    plain = _plain(prompt)
    if isinstance(plain, list) and plain and isinstance(plain[0], int):
        return of_ids(plain)
    return _of_text(plain) if isinstance(plain, str) and not around else _of_json([around, plain])


def _plain(prompt: Any) -> Any:
    """One user's message is the same prompt as its text, whichever API carries it."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        return prompt
    turns = [_turn(turn) if isinstance(turn, dict) else turn for turn in prompt]
    match turns:
        case [{"role": "user", "content": str(text)} as turn] if len(turn) == 2:
            return text
    return turns


def _turn(turn: JsonObject) -> JsonObject:
    kept = {key: value for key, value in turn.items() if value is not None and key != "type"}
    return kept | {"content": _text(kept["content"])} if "content" in kept else kept


def _text(content: Any) -> Any:
    one_part = isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict)
    return content[0].get("text", content) if one_part else content


def _of_text(text: str) -> str:
    return _digest(b"t", text.encode(errors="surrogatepass"))


def _of_json(value: Any) -> str:
    return _digest(b"j", _CANONICAL.encode(value).encode())


def _digest(kind: bytes, data: bytes) -> str:
    digest = hashlib.sha256(kind)
    digest.update(data)
    return digest.hexdigest()[:32]
