"""The preflight of an embedding does the whole work, so the answer is made of its results.

Each vector stays as the JSON text that it came in, which takes far less memory than its floats.
"""

import base64
import json
from array import array
from collections.abc import Iterable, Sequence

from admission.core.jsonbody import JsonObject, encode, merged


def packed(reply: JsonObject) -> JsonObject:
    """Give the reply for one text, with its vector encoded."""
    (vector,) = reply.get("embeddings") or [[]]
    # Go leaves out a count of 0, which only an empty text can have.
    return {"prompt_eval_count": 0, **reply, "embeddings": encode(vector)}


def shared_out(reply: JsonObject, sizes: Sequence[int]) -> list[JsonObject] | None:
    """Make a reply for each text of a batch. Ollama counts only the whole, so each gets a share.

    It gives None if the reply is not one for so many texts.
    """
    vectors, tokens_left = reply.get("embeddings"), reply.get("prompt_eval_count", 0)
    if not isinstance(vectors, list) or len(vectors) != len(sizes):
        return None
    replies = []
    size_left = sum(sizes)
    for vector, size in zip(vectors, sizes, strict=True):
        share = tokens_left * size // size_left
        tokens_left -= share
        size_left -= size
        replies.append(packed(reply | {"embeddings": [vector], "prompt_eval_count": share}))
    return replies


def as_native(replies: Sequence[JsonObject], model: str | None) -> bytes:
    """Make the reply of /api/embed."""
    vectors = _list_of(reply["embeddings"] for reply in replies)
    figures = {
        "total_duration": max(reply.get("total_duration", 0) for reply in replies),
        "load_duration": max(reply.get("load_duration", 0) for reply in replies),
        "prompt_eval_count": _tokens(replies),
    }
    return merged(encode({"model": model}), b'{"embeddings":%s}' % vectors, encode(figures))


def as_openai(replies: Sequence[JsonObject], model: str | None, *, in_base64: bool) -> bytes:
    """Make the reply of /v1/embeddings."""
    items = []
    for index, reply in enumerate(replies):
        vector = reply["embeddings"]
        if in_base64:
            vector = _in_base64(vector)
        items.append(b'{"object":"embedding","embedding":%s,"index":%d}' % (vector, index))
    tokens = _tokens(replies)
    rest = {"model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return merged(b'{"object":"list","data":%s}' % _list_of(items), encode(rest))


def _list_of(encoded_items: Iterable[bytes]) -> bytes:
    return b"[" + b",".join(encoded_items) + b"]"


def _tokens(replies: Sequence[JsonObject]) -> int:
    return sum(reply["prompt_eval_count"] for reply in replies)


def _in_base64(vector: bytes) -> bytes:
    floats = array("f", json.loads(vector))
    return encode(base64.b64encode(floats.tobytes()).decode())
