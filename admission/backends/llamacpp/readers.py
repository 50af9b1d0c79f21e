"""llama.cpp's APIs, each read into the calls that count it."""

from dataclasses import dataclass, replace
from typing import Literal

from admission.apis.conversations import moved_to_max_tokens, responses_input
from admission.apis.reading import in_the_form_of, objects, texts
from admission.backends.llamacpp import messages
from admission.backends.llamacpp.responses import as_chat
from admission.core.errors import invalid, uncountable
from admission.core.inputs import check_prompt_count
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS, MAX_PROMPTS
from admission.core.output import OutputAsk

# The fields that limit the output. The first that holds a number wins.
LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")


@dataclass(frozen=True, slots=True)
class Call:
    """One prompt, as the body of the first call that counts it."""

    path: Literal["/apply-template", "/tokenize", "/v1/messages/count_tokens"]
    request: JsonObject
    # In base64.
    images: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Pairs:
    query: str
    documents: list[str]

    def calls(self, model: str | None) -> list[Call]:
        named = {"model": model} if model else {}
        return [
            Call("/tokenize", named | {"content": one}) for one in (self.query, *self.documents)
        ]


def read_rerank(body: JsonObject) -> Job[Pairs]:
    field = "texts" if "texts" in body and "documents" not in body else "documents"
    (query,) = texts(body.get("query"), "query", 1)
    return Job([Pairs(query, texts(body.get(field), field, MAX_INPUTS))], field, model=_model(body))


def read_chat(body: JsonObject) -> Job[Call]:
    return _conversation(body, body, "messages", _output(body, LIMIT_FIELDS, "max_tokens"))


def read_responses(body: JsonObject) -> Job[Call]:
    items = responses_input(body)
    with in_the_form_of("Responses", "input"):
        request = as_chat(body, items)
    newer = "max_output_tokens" if "max_output_tokens" in body else "max_tokens"
    ask = _output(body, (*LIMIT_FIELDS[:-1], newer), "max_output_tokens")
    return replace(_conversation(body, request, "input", ask), renamed={"messages": "input"})


def read_messages(body: JsonObject) -> Job[Call]:
    ask = _output(body, ("max_tokens",), "max_tokens")
    turns = objects(body.get("messages"), "messages")
    if any(part.get("type") == "image" for part in _parts(turns)):  # count_tokens leaves them out
        with in_the_form_of("Messages", "messages"):
            return _conversation(body, messages.as_chat(body), "messages", ask)
    return Job([Call("/v1/messages/count_tokens", body)], "messages", ask, model=_model(body))


def read_completion(body: JsonObject) -> Job[Call]:
    return _completion(body, _output(body, LIMIT_FIELDS, "max_tokens"))


def read_native(body: JsonObject) -> Job[Call]:
    return _completion(body, _output(body, LIMIT_FIELDS, "n_predict"))


def read_embeddings(body: JsonObject) -> Job[Call]:
    field = "content" if "content" in body and "input" not in body else "input"
    return Job(_plain(body, field, MAX_INPUTS), field, model=_model(body))


def output_on_an_old_build(body: JsonObject, ask: OutputAsk) -> OutputAsk:
    """Correct a request's output limit for a build that ignores `max_completion_tokens`."""
    if ask.param != "max_completion_tokens":
        return ask  # `n_predict` is given, and wins on every build
    return moved_to_max_tokens(_output(body, ("max_tokens",), "max_tokens"), ask)


def _conversation(body: JsonObject, request: JsonObject, param: str, ask: OutputAsk) -> Job[Call]:
    parts = _parts(objects(request.get("messages"), param))
    images = tuple(_image(part, param) for part in parts if part.get("type") != "text")
    return Job([Call("/apply-template", request, images)], param, ask, model=_model(body))


def _parts(turns: list[JsonObject]) -> list[JsonObject]:
    lists = (turn["content"] for turn in turns if isinstance(turn.get("content"), list))
    return [part for parts in lists for part in parts if isinstance(part, dict)]


def _image(part: JsonObject, param: str) -> str:
    image = part.get("image_url") if part.get("type") == "image_url" else None
    url = image.get("url") if isinstance(image, dict) else None
    if not (isinstance(url, str) and url.startswith("data:")):
        raise uncountable(param, "of its parts, only text and images in data URLs are known")
    return url.partition(",")[2]


def _completion(body: JsonObject, ask: OutputAsk) -> Job[Call]:
    return Job(_plain(body, "prompt", MAX_PROMPTS), "prompt", ask, model=_model(body))


def _plain(body: JsonObject, field: str, limit: int) -> list[Call]:
    """A list with a token id in it is one prompt, and may have text between the ids."""
    value = body.get(field)
    several = isinstance(value, list) and not any(isinstance(one, int) for one in value)
    items = value if several else [value]
    if not items or value is None:
        raise invalid(f"`{field}` must be text or token ids, or a list of either.", field)
    check_prompt_count(len(items), field, limit)
    for item in items:
        if isinstance(item, dict):
            raise uncountable(field, "a prompt in an object may hold images, which are not counted")
        if not all(type(one) in (str, int) for one in (item if isinstance(item, list) else [item])):
            raise invalid(f"`{field}` must be text or token ids, or a list of either.", field)
    named = {"model": body["model"]} if _model(body) else {}
    return [Call("/tokenize", {**named, "content": item, "add_special": True}) for item in items]


def _output(body: JsonObject, fields: tuple[str, ...], usual: str) -> OutputAsk:
    """A limit that is no number is ignored, one below 0 is none, and 0 gives one token."""
    given = [name for name in fields if isinstance(body.get(name), int | float)]
    written = tuple(dict.fromkeys((usual, *given)))
    if not given or not 0 <= body[given[0]] < 2**31:
        return OutputAsk(given[0] if given else usual, None, fields=written)
    return OutputAsk(given[0], int(body[given[0]]), fields=written)


def _model(body: JsonObject) -> str | None:
    """Only a router reads it."""
    return model if isinstance(model := body.get("model"), str) else None
