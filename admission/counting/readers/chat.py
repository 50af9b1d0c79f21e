"""/v1/chat/completions, its batch form, and /v1/completions."""

from dataclasses import replace
from typing import Any

from admission.apis.common import CHAT
from admission.apis.conversations import chat_output
from admission.apis.reading import integer, objects
from admission.core.errors import invalid, uncountable
from admission.core.inputs import check_prompt_count
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk
from admission.counting.plain import plain_prompts
from admission.counting.prompts import Chat, Prompt
from admission.counting.readers.fields import switches_to_disable, truncation

# All that shapes the prompt. Nothing else is sent: /tokenize would act on a `prompt`, say.
TEMPLATE_FIELDS = (
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "media_io_kwargs",
    "mm_processor_kwargs",
)
_RENDERED_FIELDS = {*TEMPLATE_FIELDS, "tools", "documents", "reasoning_effort", "response_format"}


def read(body: JsonObject) -> Job[Chat]:
    """Read a request to /v1/chat/completions."""
    return _job(body, [chat_prompt(body.get("messages"), body)])


def read_completion(body: JsonObject) -> Job[Prompt]:
    """Read a request to /v1/completions."""
    if body.get("suffix") is not None:
        raise uncountable("suffix", "models that take one render it in a form of their own")
    output = OutputAsk(
        "max_tokens",
        integer(body, "max_tokens"),
        unset_means=16,
        floor=integer(body, "min_tokens") or 0,
    )
    prompts = plain_prompts(body, "prompt")
    return Job(
        prompts,
        "prompt",
        output,
        truncation=truncation(body, prompts),
        model=body.get("model"),
        switches_to_disable=switches_to_disable(body),
    )


def read_batch(body: JsonObject) -> Job[Chat]:
    """Read a request to /v1/chat/completions/batch."""
    conversations = body.get("messages")
    if not (isinstance(conversations, list) and conversations):
        raise invalid("`messages` must be a list of one or more conversations.", "messages")
    check_prompt_count(len(conversations), "messages")
    options = {**body, "tools": None}  # this route shows the model none
    return _job(body, [chat_prompt(messages, options) for messages in conversations])


def chat_prompt(messages: Any, options: JsonObject) -> Chat:
    """Make the /tokenize request that renders as the chat route does."""
    request = {
        name: value
        for name, value in options.items()
        if name in _RENDERED_FIELDS and value is not None
    }
    request["messages"] = [_message(message) for message in objects(messages, "messages")]
    if request.get("tools") == []:
        del request["tools"]  # Chat reads it as None, and templates can tell the two apart.
    if not isinstance(request.get("chat_template_kwargs", {}), dict):
        raise invalid("`chat_template_kwargs` must be an object.", "chat_template_kwargs")
    return Chat(request)


def _message(message: JsonObject) -> JsonObject:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    for part in *parts, message.get("reasoning"):
        if isinstance(part, dict) and part.get("type") == "prompt_embeds":
            raise uncountable("prompt_embeds", "/tokenize does not read embeddings")
    if "reasoning_content" not in message:
        return message
    # The chat route renames this field, and /tokenize does not.
    renamed = dict(message)
    reasoning = renamed.pop("reasoning_content")
    if reasoning is not None and renamed.get("reasoning") is None:
        renamed["reasoning"] = reasoning
    return renamed


def _job(body: JsonObject, prompts: list[Chat]) -> Job[Chat]:
    return Job(
        prompts,
        "messages",
        chat_output(body),
        truncation=truncation(body, prompts),
        model=body.get("model"),
        switches_to_disable=switches_to_disable(body),
    )


BATCH_API = replace(CHAT, name="/v1/chat/completions/batch", sample=None)
