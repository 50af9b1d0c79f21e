"""llama.cpp's APIs, each read into the calls that count it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from admission.backends.llamacpp.responses import as_chat
from admission.core.errors import invalid, uncountable
from admission.core.inputs import check_prompt_count
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS, MAX_PROMPTS
from admission.core.output import OutputAsk
from admission.wire.conversations import responses_input
from admission.wire.reading import in_the_form_of, objects

# The fields that limit the output. The first that holds a number wins.
LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")


@dataclass(frozen=True, slots=True)
class Call:
    """One prompt, as the body of the first call that counts it."""

    path: Literal["/apply-template", "/tokenize", "/v1/messages/count_tokens"]
    request: JsonObject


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
    _refuse_media(body.get("messages"), "messages", ("image",))
    objects(body.get("messages"), "messages")
    prompts = [Call("/v1/messages/count_tokens", body)]
    ask = _output(body, ("max_tokens",), "max_tokens")
    return Job(prompts, "messages", ask, model=_model(body))


def read_completion(body: JsonObject) -> Job[Call]:
    return _completion(body, _output(body, LIMIT_FIELDS, "max_tokens"))


def read_native(body: JsonObject) -> Job[Call]:
    return _completion(body, _output(body, LIMIT_FIELDS, "n_predict"))


def read_embeddings(body: JsonObject) -> Job[Call]:
    field = "content" if "content" in body and "input" not in body else "input"
    return Job(_plain(body, field, MAX_INPUTS), field, model=_model(body))


def _conversation(body: JsonObject, request: JsonObject, param: str, ask: OutputAsk) -> Job[Call]:
    _refuse_media(objects(request.get("messages"), param), param, ("image_url", "input_audio"))
    return Job([Call("/apply-template", request)], param, ask, model=_model(body))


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


def _refuse_media(turns: Any, param: str, kinds: tuple[str, ...]) -> None:
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, dict):
            if turn.get("type") in (*kinds, "input_video"):
                raise uncountable(param, "the server's count leaves out images and sound")
            _refuse_media(turn.get("content"), param, kinds)


def _model(body: JsonObject) -> str | None:
    """Only a router reads it."""
    return model if isinstance(model := body.get("model"), str) else None
