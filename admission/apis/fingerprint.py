"""A digest of each prompt in a request, by which a record can be known again without its text.

Ledgers store these, so what this module computes for a given body and version never changes.
"""

import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any

from admission.apis import fields
from admission.apis.fields import Pairs, Part, Prompts, Questions
from admission.core.jsonbody import JsonObject

# Marks a prompt that was sent as token ids.
IDS = "ids:"
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def fingerprints(body: JsonObject, text_fields: Collection[str], version: int = 2) -> list[str]:
    """Give one fingerprint for each prompt, as a ledger of that version has it."""
    request = fields.split(body, text_fields, version)
    if version > 1 and "state" in request.shared:
        # The model reads a record's keys in their order, which the canonical form would lose.
        request.shared["state"] = json.dumps(request.shared["state"])
    match request:
        case Questions():
            return _of_questions(request, version)
        case Pairs():
            return _of_pairs(request)
        case Prompts():
            return _of_prompts(request, version)


def plain_text(body: JsonObject, text_fields: Collection[str]) -> str | None:
    """Give a request's one prompt, if that is a text with nothing around it."""
    values = list(fields.given(body, text_fields).values())
    if len(values) != 1:
        return None
    prompts = fields.prompts_in(values[0])
    if len(prompts) != 1:
        return None
    prompt = _simplified(prompts[0])
    return prompt if isinstance(prompt, str) else None


def of_ids(ids: Sequence[Any]) -> str:
    """Give the fingerprint of a prompt of token ids."""
    return IDS + _of_json(ids)


def of_bytes(raw: bytes) -> str:
    """Give the fingerprint of a body in which no prompt could be found."""
    return _digest(b"b", raw)


def is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)


def _of_questions(request: Questions, version: int) -> list[str]:
    # What the prompts share is digested once, since there may be thousands of them.
    shared = _of_json(request.shared)
    if version == 1:
        return [_of_json([shared, question]) for question in request.questions]
    digests = []
    for index, question in enumerate(request.questions):
        # The model reads the options in their order too.
        options = json.dumps(question.get("criteria")) if isinstance(question, dict) else None
        named = question if request.ids is None else [request.ids[index], question]
        digests.append(_of_json([shared, [named, options]]))
    return digests


def _of_pairs(request: Pairs) -> list[str]:
    shared = _of_json(request.shared)
    queries = [_of_json([shared, query]) for query in request.queries]
    return [
        _of_json([queries[index % len(queries)], document])
        for index, document in enumerate(request.documents)
    ]


def _of_prompts(request: Prompts, version: int) -> list[str]:
    shared = None
    if request.shared:
        # A preamble is the same under either of its names.
        rest = dict(request.shared)
        names = [name for name in fields.names_of(Part.PREAMBLE) if name in rest]
        preambles = [_simplified_content(rest.pop(name)) for name in names]
        shared = _of_json([preambles, rest])
    return [_of_prompt(_simplified(prompt), shared, version) for prompt in request.prompts]


def _of_prompt(prompt: Any, shared: str | None, version: int) -> str:
    if is_token_ids(prompt) and (shared is None or version == 1):
        return of_ids(prompt)
    if isinstance(prompt, str) and shared is None:
        return _digest(b"t", prompt.encode(errors="surrogatepass"))
    return _of_json([shared, prompt])


def _simplified(prompt: Any) -> Any:
    """Give a conversation one form, whichever API carries it. One user's message is its text."""
    is_conversation = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
    if not is_conversation:
        return prompt
    turns = [_simplified_turn(turn) for turn in prompt]
    match turns:
        case [{"role": "user", "content": str(text), **others}] if not others:
            return text
    return turns


def _simplified_turn(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    kept = {key: value for key, value in turn.items() if value is not None and key != "type"}
    if "content" in kept:
        kept["content"] = _simplified_content(kept["content"])
    return kept


def _simplified_content(content: Any) -> Any:
    """Give a list of one text part as its text."""
    match content:
        case [{"text": text}]:
            return text
    return content


def _of_json(value: Any) -> str:
    return _digest(b"j", _CANONICAL.encode(value).encode())


def _digest(kind: bytes, data: bytes) -> str:
    digest = hashlib.sha256(kind)
    digest.update(data)
    return digest.hexdigest()[:32]
