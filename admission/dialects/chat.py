"""/v1/chat/completions and its batch form."""

from collections.abc import Sequence
from typing import Any

from admission.counting.prompts import Chat
from admission.dialects import envelopes
from admission.dialects.reading import integer, objects, truncation
from admission.errors import dropped, invalid, uncountable
from admission.jsonbody import JsonObject
from admission.model import Api, Job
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
_ASSISTANTS_FIELDS = ("tool_calls", "reasoning", "reasoning_content")
_BOTH_LIMITS = ("max_tokens", "max_completion_tokens")
_RENDERED_FIELDS = {*TEMPLATE_FIELDS, "tools", "documents", "reasoning_effort", "response_format"}


def read(body: JsonObject) -> Job[Chat]:
    return _job(body, [chat_prompt(body.get("messages"), body)])


def read_batch(body: JsonObject) -> Job[Chat]:
    conversations = body.get("messages")
    if not (isinstance(conversations, list) and conversations):
        raise invalid("`messages` must be a list of one or more conversations.", "messages")
    check_prompt_count(len(conversations), "messages")
    if body.get("tools"):
        what = "the batch route shows the model no tools"
        raise dropped("tools", what, "Send each conversation to /v1/chat/completions.")
    options = {**body, "tools": None}
    return _job(body, [chat_prompt(messages, options) for messages in conversations])


def chat_prompt(messages: Any, options: JsonObject) -> Chat:
    """The /tokenize request that renders as the chat route does."""
    request = {
        name: value
        for name, value in options.items()
        if name in _RENDERED_FIELDS and value is not None
    }
    turns = enumerate(objects(messages, "messages"))
    request["messages"] = [_message(message, index) for index, message in turns]
    if request.get("tools") == []:
        del request["tools"]  # Chat reads it as None, and templates can tell the two apart.
    if not isinstance(request.get("chat_template_kwargs", {}), dict):
        raise invalid("`chat_template_kwargs` must be an object.", "chat_template_kwargs")
    return Chat(request)


def _message(message: JsonObject, index: int) -> JsonObject:
    if len(message) > 2 or "content" not in message:
        others = () if message.get("role") == "assistant" else _ASSISTANTS_FIELDS
        _check_unread(message, index, ("refusal", *others))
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


def check_legacy_fields(body: JsonObject, turns: Sequence[JsonObject]) -> None:
    """For a server whose other fields are read in its own way. None of them reads these."""
    _check_functions(body)
    for index, message in enumerate(turns):
        _check_unread(message, index, ["refusal"])


def _check_functions(body: JsonObject) -> None:
    if body.get("functions"):
        raise dropped("functions", "it reads only the newer form", "Send them in `tools`.")


def _check_unread(message: JsonObject, index: int, unread: Sequence[str]) -> None:
    if message.get("function_call"):
        what = "it reads only the newer form of a call"
        raise dropped(f"messages[{index}].function_call", what, "Send it in `tool_calls`.")
    for field in unread:
        if message.get(field):
            what = "it does not read that field in a message of this role"
            raise dropped(f"messages[{index}].{field}", what, "Put the text in `content`.")


def _job(body: JsonObject, prompts: list[Chat]) -> Job[Chat]:
    _check_functions(body)
    return Job(
        prompts, "messages", output_limit(body), truncation(body, prompts), body.get("model")
    )


def output_limit(body: JsonObject) -> OutputAsk:
    newer, older = integer(body, "max_completion_tokens"), integer(body, "max_tokens")
    param, tokens = ("max_tokens", older) if newer is None else ("max_completion_tokens", newer)
    # Some servers read only the older field, so that one is always written.
    fields = _BOTH_LIMITS if "max_completion_tokens" in body else _BOTH_LIMITS[:1]
    return OutputAsk(param, tokens, floor=integer(body, "min_tokens") or 0, fields=fields)


API = Api(
    name="/v1/chat/completions",
    envelope=envelopes.openai,
    read=read,
    content=("messages", "tools", "documents"),
    sample={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
)
BATCH_API = Api(
    name="/v1/chat/completions/batch",
    envelope=envelopes.openai,
    read=read_batch,
    content=API.content,
)
