"""Ollama's chat, completions and embeddings routes, as the native requests it makes of them."""

from functools import partial
from typing import Any

from admission.apis.conversations import moved_to_max_tokens
from admission.apis.reading import in_the_form_of, label
from admission.backends.ollama import embeddings
from admission.backends.ollama.fields import fields
from admission.backends.ollama.native import Native, embedding, generation, output_limit
from admission.backends.ollama.restating import (
    format_field,
    image_data,
    parsed_arguments,
    pick,
    think_field,
    tool_call,
)
from admission.core.errors import invalid, uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject


def read_chat(body: JsonObject) -> Job[Native]:
    """Read a request to /v1/chat/completions."""
    request = pick(body, "model", "tools", "_debug_render_only")
    with in_the_form_of("OpenAI chat", "messages"):
        request["messages"] = _messages([fields(item) for item in body.get("messages") or ()])
        request |= format_field(fields(body.get("response_format")))
        request |= think_field(_effort(body))
    ask = moved_to_max_tokens(
        output_limit("max_tokens", body.get("max_tokens")),
        output_limit("max_completion_tokens", body.get("max_completion_tokens")),
    )
    return generation("/api/chat", request, "messages", ask)


def read_completion(body: JsonObject) -> Job[Native]:
    """Read a request to /v1/completions."""
    if not isinstance(body.get("prompt"), str | None):
        raise invalid("`prompt` must be one string on this server.", "prompt")
    request = pick(body, "model", "prompt", "suffix", "_debug_render_only")
    ask = output_limit("max_tokens", body.get("max_tokens"))
    return generation("/api/generate", request, "prompt", ask)


def read_embeddings(body: JsonObject) -> Job[Native]:
    """Read a request to /v1/embeddings."""
    request = pick(body, "model", "input", "dimensions")
    if request.get("input") == "":
        request["input"] = [""]  # unlike the native route, this one embeds an empty string
    encoding = str(body.get("encoding_format") or "float").lower()
    if encoding not in ("float", "base64"):
        return embedding(request, "input")  # the server will have its own word on that
    make_answer = partial(embeddings.as_openai, in_base64=encoding == "base64")
    return embedding(request, "input", make_answer=make_answer)


def _effort(body: JsonObject) -> Any:
    if body.get("reasoning") is None:
        return body.get("reasoning_effort")
    return fields(body["reasoning"]).get("effort")


def _messages(originals: list[JsonObject]) -> list[JsonObject]:
    names_by_call_id = {}
    for message in originals:
        for call in _calls(message):
            names_by_call_id[call["id"]] = call["function"]["name"]
    messages = []
    for message in originals:
        messages += _restated(message, names_by_call_id)
    return messages


def _calls(message: JsonObject) -> list[JsonObject]:
    calls = []
    for call in map(fields, message.get("tool_calls") or ()):
        function = fields(call.get("function"))
        arguments = parsed_arguments(function.get("arguments", ""), "messages")
        calls.append(tool_call(call.get("id"), function.get("name"), arguments))
    return calls


def _restated(message: JsonObject, names_by_call_id: dict[Any, Any]) -> list[JsonObject]:
    """Give the native messages for one of the client's."""
    role = message.get("role")
    content = message.get("content")
    call_id = message.get("tool_call_id")
    calls = _calls(message)
    others = {"thinking": message.get("reasoning"), "tool_calls": calls, "tool_call_id": call_id}
    if str(role).lower() == "tool" and content is not None:
        name = message.get("name")
        if not name and call_id:
            name = label(names_by_call_id.get(call_id), "messages")
        others["tool_name"] = name or None
    if not isinstance(content, list):
        return [{"role": role, "content": content, **others}]

    # Each part is a message of its own, and the other fields are kept only beside a call.
    messages = [{"role": label(role, "messages"), **_part(part)} for part in content]
    if calls and not messages:
        raise uncountable("messages", "calls with an empty list as content join the turn before")
    if calls:
        messages[-1] |= others
    return messages


def _part(part: JsonObject) -> JsonObject:
    if part["type"] == "text":
        return {"content": part["text"]}
    if part["type"] == "image_url":
        return {"images": [image_data(part["image_url"])]}
    raise uncountable("messages", "of its parts, only text and images are known")
