"""llama.cpp's APIs, each read into the calls that count it."""

from dataclasses import dataclass, replace
from typing import Any

from admission.apis.conversations import moved_to_max_tokens, responses_input
from admission.apis.reading import in_the_form_of, objects, texts
from admission.backends.copies import doubt_about
from admission.backends.llamacpp import messages, responses
from admission.core.errors import Refusal, invalid, uncountable
from admission.core.inputs import check_prompt_count
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS, MAX_PROMPTS
from admission.core.output import OutputAsk

# The routes that count a request in its own API. Only later builds have the first two.
CHAT_TOKENS = "/v1/chat/completions/input_tokens"
RESPONSES_TOKENS = "/v1/responses/input_tokens"
MESSAGES_TOKENS = "/v1/messages/count_tokens"
# The fields that limit the output. The first that holds a number wins.
_LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")


@dataclass(frozen=True, slots=True)
class Call:
    """One prompt, as the body of the first call that counts it."""

    path: str
    request: JsonObject
    # In base64.
    images: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Pairs:
    """A query, and the documents that are each paired with it."""

    query: str
    documents: list[str]

    def calls(self, model: str | None) -> list[Call]:
        """Give the calls that count the query, and then each document."""
        all_texts = self.query, *self.documents
        return [Call("/tokenize", _for_model(model, {"content": text})) for text in all_texts]


def read_chat(body: JsonObject) -> Job[Call]:
    """Read a request to /v1/chat/completions."""
    return _chat_job(body, body, "messages", _output(body, _LIMIT_FIELDS, usual="max_tokens"))


def read_responses(body: JsonObject) -> Job[Call]:
    """Read a request to /v1/responses."""
    items = responses_input(body)
    with in_the_form_of("Responses", "input"):
        chat = responses.as_chat(body, items)
    job = _chat_job(body, chat, "input", _responses_output(body))
    return replace(job, renamed={"messages": "input"})


def read_messages(body: JsonObject) -> Job[Call]:
    """Read a request to /v1/messages."""
    job = read_messages_for_own_route(body)
    if not any(part.get("type") == "image" for part in _parts(body["messages"])):
        return job
    # count_tokens leaves images out.
    assert job.output
    with in_the_form_of("Messages", "messages"):
        job = _chat_job(body, messages.as_chat(body), "messages", job.output)
    return replace(job, doubt=doubt_about(body, "/v1/messages"))


def read_chat_for_own_route(body: JsonObject) -> Job[Call]:
    """Read a chat for a build that counts each API itself, images and all."""
    objects(body.get("messages"), "messages")
    ask = _output(body, _LIMIT_FIELDS, usual="max_tokens")
    return Job([Call(CHAT_TOKENS, body)], "messages", ask, model=_model(body))


def read_responses_for_own_route(body: JsonObject) -> Job[Call]:
    """Read a request to /v1/responses for such a build."""
    responses_input(body)
    return Job([Call(RESPONSES_TOKENS, body)], "input", _responses_output(body), model=_model(body))


def read_messages_for_own_route(body: JsonObject) -> Job[Call]:
    """Read a request to /v1/messages for such a build."""
    objects(body.get("messages"), "messages")
    ask = _output(body, ("max_tokens",), usual="max_tokens")
    return Job([Call(MESSAGES_TOKENS, body)], "messages", ask, model=_model(body))


def read_completion(body: JsonObject) -> Job[Call]:
    """Read a request to /v1/completions."""
    return _completion_job(body, _output(body, _LIMIT_FIELDS, usual="max_tokens"))


def read_native(body: JsonObject) -> Job[Call]:
    """Read a request to /completion."""
    return _completion_job(body, _output(body, _LIMIT_FIELDS, usual="n_predict"))


def read_embeddings(body: JsonObject) -> Job[Call]:
    """Read a request to /v1/embeddings, or to the native route."""
    field = "content" if "content" in body and "input" not in body else "input"
    return Job(_plain_prompts(body, field, MAX_INPUTS), field, model=_model(body))


def read_rerank(body: JsonObject) -> Job[Pairs]:
    """Read a request to /rerank."""
    field = "texts" if "texts" in body and "documents" not in body else "documents"
    (query,) = texts(body.get("query"), "query", 1)
    documents = texts(body.get(field), field, MAX_INPUTS)
    return Job([Pairs(query, documents)], field, model=_model(body))


def output_on_an_old_build(body: JsonObject, ask: OutputAsk) -> OutputAsk:
    """Correct a request's output limit for a build that ignores `max_completion_tokens`."""
    if ask.param != "max_completion_tokens":
        return ask  # `n_predict` is given, and wins on every build
    return moved_to_max_tokens(_output(body, ("max_tokens",), usual="max_tokens"), ask)


def _responses_output(body: JsonObject) -> OutputAsk:
    # The server renames `max_output_tokens`, over any `max_tokens`.
    last_field = "max_output_tokens" if "max_output_tokens" in body else "max_tokens"
    limit_fields = "n_predict", "max_completion_tokens", last_field
    return _output(body, limit_fields, usual="max_output_tokens")


def _chat_job(body: JsonObject, chat: JsonObject, param: str, ask: OutputAsk) -> Job[Call]:
    parts = _parts(objects(chat.get("messages"), param))
    images = tuple(_image_data(part, param) for part in parts if part.get("type") != "text")
    return Job([Call("/apply-template", chat, images)], param, ask, model=_model(body))


def _parts(turns: list[JsonObject]) -> list[JsonObject]:
    parts = []
    for turn in turns:
        if isinstance(turn.get("content"), list):
            parts += [part for part in turn["content"] if isinstance(part, dict)]
    return parts


def _image_data(part: JsonObject, param: str) -> str:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
            return url.partition(",")[2]
    raise uncountable(param, "of its parts, only text and images in data URLs are known")


def _completion_job(body: JsonObject, ask: OutputAsk) -> Job[Call]:
    return Job(_plain_prompts(body, "prompt", MAX_PROMPTS), "prompt", ask, model=_model(body))


def _plain_prompts(body: JsonObject, field: str, limit: int) -> list[Call]:
    value = body.get(field)
    if value is None or value == []:
        raise _not_a_prompt(field)
    # A list with a token id in it is one prompt, and may have text between the ids.
    are_several = isinstance(value, list) and not any(isinstance(item, int) for item in value)
    prompts = value if are_several else [value]
    check_prompt_count(len(prompts), field, limit)
    calls = []
    for prompt in prompts:
        _check_plain(prompt, field)
        request = _for_model(_model(body), {"content": prompt, "add_special": True})
        calls.append(Call("/tokenize", request))
    return calls


def _check_plain(prompt: Any, field: str) -> None:
    if isinstance(prompt, dict):
        raise uncountable(field, "a prompt in an object may hold images, which are not counted")
    pieces = prompt if isinstance(prompt, list) else [prompt]
    if any(type(piece) not in (str, int) for piece in pieces):
        raise _not_a_prompt(field)


def _not_a_prompt(field: str) -> Refusal:
    return invalid(f"`{field}` must be text or token ids, or a list of either.", field)


def _output(body: JsonObject, fields: tuple[str, ...], *, usual: str) -> OutputAsk:
    """Read the output limit. One that is no number is ignored, and one below 0 is none."""
    numeric_fields = [name for name in fields if isinstance(body.get(name), int | float)]
    # A new limit goes in the usual field, and in any other that would win over that.
    to_write = (usual, *(name for name in numeric_fields if name != usual))
    if not numeric_fields:
        return OutputAsk(usual, None, fields=to_write)
    winner = numeric_fields[0]
    tokens = int(body[winner]) if 0 <= body[winner] < 2**31 else None
    return OutputAsk(winner, tokens, fields=to_write)


def _model(body: JsonObject) -> str | None:
    """Give the model's name, which only a router reads."""
    model = body.get("model")
    return model if isinstance(model, str) else None


def _for_model(model: str | None, request: JsonObject) -> JsonObject:
    return {"model": model, **request} if model else request
