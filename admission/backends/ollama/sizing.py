"""The size of a prompt that does not fit, which Ollama's error leaves out before 0.30.

The `context` that /api/generate returns lists a text's tokens uncut, but for any start token. The
model tokenizes the texts between images apart, so their sizes and the images' add up.
"""

import re
from functools import partial

from admission.backends.ollama.runner import Runner
from admission.core.jsonbody import JsonObject, encode, object_or_empty
from admission.runtime import workers

_IMAGE = re.compile(r"\[img-(\d{1,9})\]")
# It stops at once, and cuts the end, so that the window is the one that is cached.
_STOP_AT_ONCE = {"options": {"num_predict": 2, "stop": [""], "num_keep": -1}}


async def size_of(prompt: bytes, runner: Runner) -> int:
    """Give a prompt's tokens, or 0 if they cannot be found. It costs the reading of a window."""
    rendered = await runner.render(prompt)
    images = await workers.run(len(prompt), partial(_images_in, prompt))
    # Texts and the numbers of images take turns in this list.
    pieces = _IMAGE.split(rendered) if images else [rendered]
    texts = pieces[::2]
    image_numbers = [int(number) for number in pieces[1::2]]
    if not rendered or len(image_numbers) > len(images):
        return 0

    sizes = [await _size_of_text(text, runner) for text in texts if text]
    key = "start tokens", runner.model.digest
    start_tokens = await runner.models.facts.learn(key, partial(_count_start_tokens, runner))
    for number in image_numbers:
        image = images[number : number + 1]
        request = {"prompt": "[img-0]", "raw": True, "truncate": False, "images": image}
        reply = await _generate(request, runner)
        sizes.append(reply.get("prompt_eval_count", start_tokens) - start_tokens)
    if 0 in sizes:
        return 0  # one of those calls failed
    return start_tokens + sum(sizes)


async def _size_of_text(text: str, runner: Runner) -> int:
    reply = await _generate(_as_it_is(text), runner)
    return len(reply.get("context") or ())


async def _count_start_tokens(runner: Runner) -> int:
    reply = await _generate(_as_it_is("a"), runner)
    tokens_read = reply.get("prompt_eval_count") or 0
    return max(tokens_read - len(reply.get("context") or ()), 0)


def _as_it_is(text: str) -> JsonObject:
    """Make a request with no template. `raw` would do that too, but returns no `context`."""
    return {"prompt": text, "template": "{{ .Prompt }}"}


async def _generate(request: JsonObject, runner: Runner) -> JsonObject:
    answer = await runner.send("/api/generate", encode(request | _STOP_AT_ONCE))
    return answer.body


def _images_in(prompt: bytes) -> list[object]:
    request = object_or_empty(prompt)
    holders = request.get("messages") or [request]
    return [image for holder in holders for image in holder.get("images") or ()]
