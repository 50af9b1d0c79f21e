"""Ollama's own APIs. Its other APIs are restated in these in order to be counted."""

import re
from collections.abc import Callable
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


@dataclass(frozen=True, slots=True)
class Native:
    """One prompt, as the request that runs it on a route of Ollama's own."""

    path: Literal["/api/chat", "/api/generate", "/api/embed"]
    request: JsonObject
    # The client used that route itself, and so can send options.
    is_native: bool = False
    images: int = 0
    # The Messages route takes back a wish to think that the model cannot meet.
    think_is_a_wish: bool = False
    # Makes the client's reply of the preflights', given the model's name.
    answer: Callable[[list[JsonObject], str | None], bytes] | None = None

    def passes_think(self, think: Any, model: Model) -> bool:
        return not (think and self.think_is_a_wish) or "thinking" in model.capabilities


def read_chat(body: JsonObject) -> Job[Native]:
    with in_the_form_of("Ollama chat", "messages"):
        request = body | {"messages": [fields(one) for one in body.get("messages") or ()]}
    job = generation("/api/chat", request, "messages", _num_predict(body), is_native=True)
    return _with_cutting_off(job, body)


def read_generate(body: JsonObject) -> Job[Native]:
    job = generation("/api/generate", body, "prompt", _num_predict(body), is_native=True)
    return _with_cutting_off(job, body)


def read_old_embed(body: JsonObject) -> Job[Native]:
    """Its vectors are not normalised, so the preflight's will not do."""
    return _with_cutting_off(embedding(body, "prompt", is_native=True), body)


def read_embed(body: JsonObject) -> Job[Native]:
    job = embedding(body, "input", is_native=True, answer=embeddings.as_native)
    return _with_cutting_off(job, body)


def _with_cutting_off(job: Job[Native], body: JsonObject) -> Job[Native]:
    """`shift` is left alone: the output limit stops a slide, and a change can reload the model."""
    if body.get("truncate") is False:
        return job
    return replace(job, switches_off={"truncate": False})


def embedding(body: JsonObject, field: str, **about: Any) -> Job[Native]:
    given = [] if body.get(field) in (None, "", []) else texts(body[field], field, MAX_INPUTS)
    shared: JsonObject = {
        key: body[key] for key in ("model", "options", "keep_alive", "dimensions") if key in body
    }
    _options(body)
    prompts = [Native("/api/embed", {**shared, "input": [text]}, **about) for text in given]
    return Job(prompts, field, model=body.get("model"))


def generation(
    path: Literal["/api/chat", "/api/generate"],
    request: JsonObject,
    param: str,
    ask: OutputAsk,
    **about: Any,
) -> Job[Native]:
    """A request with nothing to read only loads or unloads the model."""
    has_input = request.get("messages" if path == "/api/chat" else "prompt")
    runs = has_input and request.get("_debug_render_only") is not True
    holders = request["messages"] if path == "/api/chat" else [request]
    images = sum(len(one["images"]) for one in holders if isinstance(one.get("images"), list))
    prompts = [Native(path, request, images=images, **about)] if runs else []
    return Job(prompts, param, ask, model=request.get("model"))


def output_limit(param: str, given: Any) -> OutputAsk:
    """A limit of 0 or less is none."""
    if given is None:
        return OutputAsk(param, None)
    if isinstance(given, bool) or not isinstance(given, int | float) or not abs(given) < 2**63:
        raise invalid(f"`{param}` must be a number.", param)
    return OutputAsk(param, int(given) if given >= 1 else None)


def as_preflight(prompt: Native) -> JsonObject:
    """It keeps the client's options, since any that differed could make the model reload."""
    request = dict(prompt.request)
    if prompt.path != "/api/embed":
        options = {**(request.get("options") or {}), "num_predict": 1}
        request |= {"stream": False, "options": options}
    if _unloads(request.get("keep_alive")) and not prompt.answer:
        del request["keep_alive"]
    return request


def _unloads(keep_alive: Any) -> bool:
    """Whether it is so short that the model could be gone before the real request comes."""
    if isinstance(keep_alive, str):
        lasts = r"^-.*[1-9]|[1-9]\d*(?:\.\d*)?(?:s|h|m(?!s))"
        return len(keep_alive) < 100 and not re.search(lasts, keep_alive)
    return isinstance(keep_alive, int | float) and 0 <= keep_alive < 1


def _num_predict(body: JsonObject) -> OutputAsk:
    return output_limit("options.num_predict", _options(body).get("num_predict"))


def _options(body: JsonObject) -> JsonObject:
    options = body.get("options")
    if not isinstance(options, dict | None):
        raise invalid("`options` must be an object.", "options")
    return options or {}
