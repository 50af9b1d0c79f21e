"""Ollama's own APIs. Its other APIs are restated in these in order to be counted."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from admission.apis.reading import in_the_form_of, texts
from admission.backends.ollama import embeddings
from admission.backends.ollama.fields import fields
from admission.backends.ollama.models import Model
from admission.core.errors import invalid
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS
from admission.core.output import OutputAsk

# Makes the client's reply of the preflight's replies, given the model's name.
MakeAnswer = Callable[[Sequence[JsonObject], str | None], bytes]

_SHARED_BY_TEXTS = ("model", "options", "keep_alive", "dimensions")
# A duration that is negative, and so for ever, or that has whole seconds, minutes or hours.
_LASTING_DURATION = re.compile(r"^-.*[1-9]|[1-9]\d*(?:\.\d*)?(?:s|h|m(?!s))")
_LONGEST_DURATION_CHARS = 100


@dataclass(frozen=True, slots=True)
class Native:
    """One prompt, as the request that runs it on a route of Ollama's own."""

    path: Literal["/api/chat", "/api/generate", "/api/embed"]
    request: JsonObject
    # The client used that route itself, and so can send options.
    is_native: bool = False
    # How many images it has.
    images: int = 0
    # The Messages route takes back a wish to think that the model cannot meet.
    think_is_a_wish: bool = False
    # It is set where the preflight does the whole work.
    make_answer: MakeAnswer | None = None

    @property
    def embeds(self) -> bool:
        return self.path == "/api/embed"

    def passes_think(self, think: Any, model: Model) -> bool:
        """Whether the `think` field reaches the model."""
        if think and self.think_is_a_wish:
            return "thinking" in model.capabilities
        return True


def read_chat(body: JsonObject) -> Job[Native]:
    """Read a request to /api/chat."""
    with in_the_form_of("Ollama chat", "messages"):
        messages = [fields(message) for message in body.get("messages") or ()]
    request = body | {"messages": messages}
    job = generation("/api/chat", request, "messages", _num_predict(body), is_native=True)
    return _with_cutting_off(job, body)


def read_generate(body: JsonObject) -> Job[Native]:
    """Read a request to /api/generate."""
    job = generation("/api/generate", body, "prompt", _num_predict(body), is_native=True)
    return _with_cutting_off(job, body)


def read_embed(body: JsonObject) -> Job[Native]:
    """Read a request to /api/embed."""
    job = embedding(body, "input", is_native=True, make_answer=embeddings.as_native)
    return _with_cutting_off(job, body)


def read_old_embed(body: JsonObject) -> Job[Native]:
    """Read one to /api/embeddings. Its vectors are not normalised, so the preflight's won't do."""
    return _with_cutting_off(embedding(body, "prompt", is_native=True), body)


def _with_cutting_off(job: Job[Native], body: JsonObject) -> Job[Native]:
    """`shift` is left alone: the output limit stops a slide, and a change can reload the model."""
    if body.get("truncate") is False:
        return job
    return replace(job, switches_to_disable={"truncate": False})


def embedding(
    body: JsonObject, field: str, *, is_native: bool = False, make_answer: MakeAnswer | None = None
) -> Job[Native]:
    """Make the job for the texts in one field. With none, a request only loads the model."""
    inputs = []
    if body.get(field) not in (None, "", []):
        inputs = texts(body[field], field, MAX_INPUTS)
    _options(body)
    shared = {key: body[key] for key in _SHARED_BY_TEXTS if key in body}
    prompts = [
        Native("/api/embed", {**shared, "input": [text]}, is_native, make_answer=make_answer)
        for text in inputs
    ]
    return Job(prompts, field, model=body.get("model"))


def generation(
    path: Literal["/api/chat", "/api/generate"],
    request: JsonObject,
    param: str,
    ask: OutputAsk,
    *,
    is_native: bool = False,
    think_is_a_wish: bool = False,
) -> Job[Native]:
    """Make the job for a native request. With nothing to read, it only loads or unloads."""
    if path == "/api/chat":
        has_input = bool(request["messages"])
        images = sum(map(_count_images, request["messages"]))
    else:
        has_input = bool(request.get("prompt"))
        images = _count_images(request)
    prompts = []
    if has_input and request.get("_debug_render_only") is not True:
        prompts.append(Native(path, request, is_native, images, think_is_a_wish))
    return Job(prompts, param, ask, model=request.get("model"))


def output_limit(param: str, value: Any) -> OutputAsk:
    """Read an output limit. One of 0 or less is none."""
    if value is None:
        return OutputAsk(param, None)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and abs(value) < 2**63):
        raise invalid(f"`{param}` must be a number.", param)
    return OutputAsk(param, int(value) if value >= 1 else None)


def as_preflight(prompt: Native) -> JsonObject:
    """Make the request for a trial run. It keeps the client's options, lest the model reload."""
    request = dict(prompt.request)
    if not prompt.embeds:
        request["stream"] = False
        request["options"] = {**(request.get("options") or {}), "num_predict": 1}
    a_request_follows = prompt.make_answer is None
    if a_request_follows and _unloads_at_once(request.get("keep_alive")):
        del request["keep_alive"]
    return request


def _unloads_at_once(keep_alive: Any) -> bool:
    """Whether it is so short that the model could be gone before the real request comes."""
    if isinstance(keep_alive, str):
        is_readable = len(keep_alive) < _LONGEST_DURATION_CHARS
        return is_readable and not _LASTING_DURATION.search(keep_alive)
    return isinstance(keep_alive, int | float) and 0 <= keep_alive < 1


def _count_images(holder: JsonObject) -> int:
    images = holder.get("images")
    return len(images) if isinstance(images, list) else 0


def _num_predict(body: JsonObject) -> OutputAsk:
    return output_limit("options.num_predict", _options(body).get("num_predict"))


def _options(body: JsonObject) -> JsonObject:
    options = body.get("options")
    if not isinstance(options, dict | None):
        raise invalid("`options` must be an object.", "options")
    return options or {}
