"""/v1/embeddings, /pooling and /classify."""

from dataclasses import replace
from typing import Any

from admission.apis.common import EMBEDDINGS
from admission.apis.reading import objects
from admission.core.count import Slack
from admission.core.errors import uncountable
from admission.core.inputs import check_prompt_count
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS, UNLIMITED
from admission.counting.plain import plain_prompts
from admission.counting.prompts import Chat, Prompt
from admission.counting.readers.chat import TEMPLATE_FIELDS, chat_prompt
from admission.counting.readers.fields import switches_to_disable, truncation


def read(body: JsonObject) -> Job[Prompt]:
    """Read a request to any of the three."""
    if "data" in body:
        raise uncountable("data", "a server plugin makes the prompt from it")
    # With both fields, either may run, so both are counted.
    fields = [name for name in ("input", "messages") if body.get(name) is not None] or ["input"]
    prompts = [prompt for field in fields for prompt in _prompts(body, field)]
    slack = padding_slack(body)
    if len(fields) > 1:
        slack = Slack(below=UNLIMITED, above=UNLIMITED)
    return Job(
        prompts,
        fields[0],
        truncation=truncation(body, prompts),
        switches_to_disable=switches_to_disable(body),
        model=body.get("model"),
        slack=slack,
        renamed={"prompt": "input", "messages": fields[-1]},
    )


def _prompts(body: JsonObject, field: str) -> list[Prompt]:
    value = body.get(field)
    if isinstance(value, list) and value and _is_conversation(value[0]):
        check_prompt_count(len(value), field, MAX_INPUTS)
        return [_chat(messages, body, field) for messages in value]
    if field == "messages" or _is_conversation(value):
        return [_chat(value, body, field)]
    return plain_prompts(body, field, MAX_INPUTS)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _chat(messages: Any, body: JsonObject, field: str) -> Chat:
    options = {name: body[name] for name in TEMPLATE_FIELDS if body.get(name) is not None}
    prompt = chat_prompt(objects(messages, field), {"add_generation_prompt": False, **options})
    # Unlike chat, these routes do not rename `reasoning_content`.
    return Chat({**prompt.request, "messages": messages})


def padding_slack(body: JsonObject) -> Slack | None:
    """Allow for any usage above the count, if the request asks to be padded."""
    if body.get("padding") == "max_length":
        return Slack(below=0, above=UNLIMITED)
    return None


CLASSIFY_API = replace(EMBEDDINGS, name="/classify")
POOLING_API = replace(EMBEDDINGS, name="/pooling", sample=None)
APIS = (EMBEDDINGS, POOLING_API, CLASSIFY_API)
