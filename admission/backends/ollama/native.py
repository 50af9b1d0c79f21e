"""Ollama's own APIs. Its other APIs are restated in these in order to be counted."""

from dataclasses import dataclass
from typing import Any, Literal

from admission.backends.ollama.fields import fields
from admission.core.errors import Refusal, invalid, uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS
from admission.core.output import OutputAsk
from admission.wire.reading import in_the_form_of, texts


@dataclass(frozen=True, slots=True)
class Native:
    """One prompt, as the request that runs it on a route of Ollama's own."""

    path: Literal["/api/chat", "/api/generate", "/api/embed"]
    request: JsonObject


def read_chat(body: JsonObject) -> Job[Native]:
    with in_the_form_of("Ollama chat", "messages"):
        if any(fields(message).get("images") for message in body.get("messages") or ()):
            raise no_media("messages")
    return generation("/api/chat", body, "messages", _num_predict(body))


def read_generate(body: JsonObject) -> Job[Native]:
    if body.get("images"):
        raise no_media("images")
    return generation("/api/generate", body, "prompt", _num_predict(body))


def read_old_embed(body: JsonObject) -> Job[Native]:
    return read_embed(body, "prompt")


def read_embed(body: JsonObject, field: str = "input") -> Job[Native]:
    given = [] if body.get(field) in (None, "", []) else texts(body[field], field, MAX_INPUTS)
    shared: JsonObject = {
        key: body[key] for key in ("model", "options", "keep_alive") if key in body
    }
    _options(body)
    prompts = [Native("/api/embed", {**shared, "input": [text]}) for text in given]
    return Job(prompts, field, model=body.get("model"))


def generation(
    path: Literal["/api/chat", "/api/generate"], request: JsonObject, param: str, ask: OutputAsk
) -> Job[Native]:
    """A request with nothing to read only loads or unloads the model."""
    has_input = request.get("messages" if path == "/api/chat" else "prompt")
    runs = has_input and request.get("_debug_render_only") is not True
    return Job([Native(path, request)] if runs else [], param, ask, model=request.get("model"))


def output_limit(param: str, given: Any) -> OutputAsk:
    """A limit of 0 or less is none."""
    if given is None:
        return OutputAsk(param, None)
    if isinstance(given, bool) or not isinstance(given, int | float) or not abs(given) < 2**63:
        raise invalid(f"`{param}` must be a number.", param)
    return OutputAsk(param, int(given) if given >= 1 else None)


def no_media(param: str) -> Refusal:
    return uncountable(param, "the server makes room for images and sound by a guess of its own")


def _num_predict(body: JsonObject) -> OutputAsk:
    return output_limit("options.num_predict", _options(body).get("num_predict"))


def _options(body: JsonObject) -> JsonObject:
    options = body.get("options")
    if not isinstance(options, dict | None):
        raise invalid("`options` must be an object.", "options")
    return options or {}
