"""A digest of each prompt in a request, by which a record can be known again without its text.

Ledgers store these, so what this module computes for a given body and version never changes.
"""

import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from admission.core.jsonbody import JsonObject

# Marks a prompt that was sent as token ids.
IDS = "ids:"
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))
_QUERIES = ("query", "queries", "data_1", "text_1")
_DOCUMENTS = ("documents", "items", "data_2", "text_2")
_PROMPTS = ("messages", "prompt", "input", "texts", "inputs", "content", "images")
# From version 2 these count too. Only Ollama's /api/generate reads all of them.
_ALSO_READ = ("chat_template", "template", "images", "context")
# The requests themselves are refused above this many prompts.
_MOST = 16384


class Said(NamedTuple):
    """One prompt as its texts, or as token ids."""

    texts: list[Any]
    ids: list[int]
    # 0 for a decision's later questions, which repeat the record of its first.
    weight: int = 1


def fingerprints(body: JsonObject, fields: Collection[str], version: int = 2) -> list[str]:
    """One for each prompt. `fields` are those that the model reads."""
    content = _content(body, fields, version)
    if version > 1 and "state" in content:
        content["state"] = json.dumps(content["state"])  # the model reads its keys in their order
    if "questions" in content:
        asked = content.pop("questions")
        parts = _each(asked)
        if isinstance(asked, dict):
            parts = list(asked.values() if version == 1 else asked.items())
        head = _of_json(content)
        return [
            _of_json([head, part if version == 1 else _ordered(part)]) for part in parts[:_MOST]
        ]
    if pairs := _take_pairs(content):
        (queries, documents), head = pairs, _of_json(content)
        heads = [_of_json([head, one]) for one in queries]
        return [_of_json([heads[at % len(heads)], one]) for at, one in enumerate(documents)]
    prompts = _take_prompts(content)
    # What they share is digested once, since there may be thousands of them.
    told = [_text(content.pop(name)) for name in ("instructions", "system") if name in content]
    around = _of_json([told, content]) if told or content else None
    return [_of_prompt(prompt, around, version) for prompt in prompts]


def what_is_said(body: JsonObject, fields: Collection[str]) -> list[Said]:
    """One for each fingerprint."""
    content = _content(body, fields, 2)
    if "questions" in content:
        asked = content.pop("questions")
        parts = list(asked.values())[:_MOST] if isinstance(asked, dict) else _each(asked)
        return [Said([content, part], [], int(at == 0)) for at, part in enumerate(parts)]
    if pairs := _take_pairs(content):
        queries, documents = pairs
        return [Said([queries[at % len(queries)], one], []) for at, one in enumerate(documents)]
    prompts = _take_prompts(content)
    return [Said([], one) if _is_ids(one) else Said([content, _words(one)], []) for one in prompts]


def plain_text(body: JsonObject, fields: Collection[str]) -> str | None:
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


def _content(body: JsonObject, fields: Collection[str], version: int) -> JsonObject:
    content = {name: body[name] for name in fields if body.get(name) not in (None, [])}
    if version == 1:
        return content
    also = _ALSO_READ if {"system", "prompt"} <= set(fields) else _ALSO_READ[:1]
    content |= {name: body[name] for name in also if body.get(name)}
    # A switch such as `enable_thinking` is no part of the data.
    if isinstance(arguments := body.get("chat_template_kwargs"), dict):
        texts = {k: v for k, v in arguments.items() if isinstance(v, list | dict) or " " in str(v)}
        content |= {"chat_template_kwargs": texts} if texts else {}
    return content


def _ordered(question: Any) -> list[Any]:
    """The model reads a question's options in their order, which sorted keys would lose."""
    asked = question[1] if isinstance(question, tuple) else question
    return [question, json.dumps(asked.get("criteria")) if isinstance(asked, dict) else None]


def _take_pairs(content: JsonObject) -> tuple[list[Any], list[Any]] | None:
    if not (query := next((name for name in _QUERIES if name in content), None)):
        return None
    queries = _each(content.pop(query))
    return queries, _each(next((content.pop(name) for name in _DOCUMENTS if name in content), None))


def _take_prompts(content: JsonObject) -> list[Any]:
    field = next((name for name in _PROMPTS if name in content), None)
    return _prompts(content.pop(field)) if field else []


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)


def _words(value: Any) -> Any:
    """Without the roles and types, which would stand between the parts of a text."""
    if isinstance(value, dict):
        return [_words(item) for key, item in value.items() if key not in ("role", "type")]
    return [_words(item) for item in value] if isinstance(value, list) else value


def _of_prompt(prompt: Any, around: str | None, version: int) -> str:
    plain = _plain(prompt)
    if _is_ids(plain) and (version == 1 or not around):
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
