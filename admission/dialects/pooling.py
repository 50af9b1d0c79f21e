"""/v1/embeddings, /pooling and /classify."""

from typing import Any

from admission.counting.prompts import Chat, Prompt
from admission.dialects.chat import TEMPLATE_FIELDS
from admission.dialects.job import Job, objects, plain_prompts, truncation
from admission.errors import uncountable
from admission.jsonbody import JsonObject
from admission.policy.inputs import check_prompt_count


def read(body: JsonObject) -> Job:
    if "data" in body:
        raise uncountable("data", "a server plugin makes the prompt from it")
    # With both fields, either may run, so both are counted.
    fields = [name for name in ("input", "messages") if body.get(name) is not None] or ["input"]
    prompts = [prompt for field in fields for prompt in _prompts(body, field)]
    exact = len(fields) == 1 and body.get("padding") != "max_length"
    return Job(prompts, fields[0], truncation=truncation(body), exact=exact)


def _prompts(body: JsonObject, field: str) -> list[Prompt]:
    value = body.get(field)
    if isinstance(value, list) and value and _is_conversation(value[0]):
        check_prompt_count(len(value), field)
        return [_chat(messages, body, field) for messages in value]
    if field == "messages" or _is_conversation(value):
        return [_chat(value, body, field)]
    return plain_prompts(body, field)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _chat(messages: Any, body: JsonObject, field: str) -> Chat:
    options = {name: body[name] for name in TEMPLATE_FIELDS if body.get(name) is not None}
    return Chat({"add_generation_prompt": False, **options, "messages": objects(messages, field)})
