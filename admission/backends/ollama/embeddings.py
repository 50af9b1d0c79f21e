"""The preflight of an embedding does the whole work, so the answer is made of its results."""

import base64
import json
from array import array

from admission.core.jsonbody import JsonObject, encode


def packed(reply: JsonObject) -> JsonObject:
    """With its one vector as JSON, which takes far less memory than a list of floats."""
    (vector,) = reply.get("embeddings") or [[]]
    return {"prompt_eval_count": 0, **reply, "embeddings": encode(vector)}


def as_native(replies: list[JsonObject], model: str | None) -> bytes:
    times = {
        name: max(one.get(name, 0) for one in replies)
        for name in ("total_duration", "load_duration")
    }
    rest = encode(times | {"prompt_eval_count": _tokens(replies)})
    vectors = b",".join(reply["embeddings"] for reply in replies)
    return b'{"model":%s,"embeddings":[%s],%s' % (encode(model), vectors, rest[1:])


def as_openai(replies: list[JsonObject], model: str | None, *, in_base64: bool) -> bytes:
    vectors = (_base64(one["embeddings"]) if in_base64 else one["embeddings"] for one in replies)
    item = b'{"object":"embedding","embedding":%s,"index":%d}'
    data = b",".join(item % (vector, index) for index, vector in enumerate(vectors))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), _tokens(replies))
    return b'{"object":"list","data":[%s],%s' % (data, encode({"model": model, "usage": usage})[1:])


def _tokens(replies: list[JsonObject]) -> int:
    return sum(reply["prompt_eval_count"] for reply in replies)


def _base64(vector: bytes) -> bytes:
    return b'"%s"' % base64.b64encode(array("f", json.loads(vector)).tobytes())
