"""The size of a prompt that does not fit, which Ollama's error leaves out before 0.30."""

import re

from admission.backends.ollama.models import Model, Models
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode, object_or_empty
from admission.runtime import workers

_IMAGE = re.compile(r"\[img-(\d{1,9})\]")
# It stops at once, and cuts the end, so that the window is the one that is cached.
_STOP = b'"options":{"num_predict":2,"stop":[""],"num_keep":-1}'


async def size_of(
    text: str, request: bytes, load: bytes, models: Models, model: Model, caller: Caller
) -> int:
    """Of the `text` that a request renders to, or 0. It costs the reading of a whole window.

    The `context` that /api/generate returns lists a text uncut, but for any start token. The model
    tokenizes the texts between images apart, so their sizes and the images' add up.
    """

    async def generate(prompt: str, **more: object) -> JsonObject:
        asked = encode({"prompt": prompt, **(more or {"template": "{{ .Prompt }}"})})
        payload = b"{%s}" % b",".join((load[1:-1], asked[1:-1], _STOP))
        return (await models.calls.send("/api/generate", payload, caller)).body

    async def count_start_tokens() -> list[int]:
        reply = await generate("a")
        return [max((reply.get("prompt_eval_count") or 0) - len(reply.get("context") or ()), 0)]

    images = await workers.run(len(request), lambda: _images_in(object_or_empty(request)))
    pieces = _IMAGE.split(text) if images else [text]
    if not text or len(pieces) > 2 * len(images) + 1:
        return 0
    sizes = [len((await generate(one)).get("context") or ()) for one in pieces[::2] if one]
    (start,) = await models.facts.learn(("start", model.digest), count_start_tokens)
    for number in map(int, pieces[1::2]):
        reply = await generate("[img-0]", raw=True, truncate=False, images=images[number:][:1])
        sizes.append(reply.get("prompt_eval_count", start) - start)
    return start + sum(sizes) if all(sizes) else 0


def _images_in(request: JsonObject) -> list[object]:
    holders = request.get("messages") or [request]
    return [image for one in holders for image in one.get("images") or ()]
