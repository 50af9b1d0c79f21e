"""/v1/chat/completions and its batch form."""

from typing import Any

from admission.counting.prompts import Chat
from admission.dialects.job import Job, integer, objects, truncation
from admission.errors import invalid, uncountable
from admission.jsonbody import JsonObject
from admission.policy.inputs import check_prompt_count
from admission.policy.output import OutputAsk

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


def read(body: JsonObject) -> Job:
    return _job(body, [chat_prompt(body.get("messages"), body)])


def read_batch(body: JsonObject) -> Job:
    conversations = body.get("messages")
    if not (isinstance(conversations, list) and conversations):
        raise invalid("`messages` must be a list of one or more conversations.", "messages")
    check_prompt_count(len(conversations), "messages")
    # The batch route never shows tools to the template.
    options = {**body, "tools": None}
    return _job(body, [chat_prompt(messages, options) for messages in conversations])


def chat_prompt(messages: Any, options: JsonObject) -> Chat:
    """The /tokenize request that renders as the chat route does."""
    request = {
        name: value
        for name, value in options.items()
        if name in _RENDERED_FIELDS and value is not None
    }
    request["messages"] = [_message(message) for message in objects(messages, "messages")]
    if request.get("tools") == []:
        del request["tools"]  # Chat reads it as None, and templates can tell the two apart.
    if "documents" in request or "reasoning_effort" in request:
        request["chat_template_kwargs"] = _template_kwargs(request)
    return Chat(request)


def _template_kwargs(request: JsonObject) -> JsonObject:
    """Repeat two fields as template arguments, the only place where vLLM 0.32 counts them."""
    given = request.get("chat_template_kwargs", {})
    if not isinstance(given, dict):
        raise invalid("`chat_template_kwargs` must be an object.", "chat_template_kwargs")
    kwargs = given | {
        key: request[key] for key in ("documents", "reasoning_effort") if key in request
    }
    if "reasoning_effort" in request:
        kwargs.setdefault("enable_thinking", request["reasoning_effort"] != "none")
    return kwargs


def _message(message: JsonObject) -> JsonObject:
    content = message.get("content")
    for part in (*(content if isinstance(content, list) else ()), message.get("reasoning")):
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


def _job(body: JsonObject, prompts: list[Chat]) -> Job:
    newer, older = integer(body, "max_completion_tokens"), integer(body, "max_tokens")
    param, tokens = ("max_tokens", older) if newer is None else ("max_completion_tokens", newer)
    output = OutputAsk(param, tokens, floor=integer(body, "min_tokens") or 0)
    # KServe reads only the older field, so that one is always written.
    fields = ("max_tokens", *({"max_completion_tokens"} & body.keys()))
    return Job(prompts, "messages", output, fields, truncation(body))
