"""The APIs that more than one kind of server has."""

from functools import cache

from admission.apis import envelopes, stops
from admission.core.api import Api
from admission.core.server import Closed, Pass

WRITING_METHODS = ("POST", "PUT", "PATCH", "DELETE")

CHAT = Api(
    "/v1/chat/completions",
    envelopes.openai,
    text_fields=("messages", "tools", "documents"),
    is_conversation=True,
    error_event=envelopes.data_event,
    mark_stop=stops.mark_chat,
    sample={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
)
COMPLETIONS = Api(
    "/v1/completions",
    envelopes.openai,
    text_fields=("prompt", "suffix"),
    error_event=envelopes.data_event,
    sample={"prompt": "Hi", "max_tokens": 1},
)
RESPONSES = Api(
    "/v1/responses",
    envelopes.openai,
    text_fields=("instructions", "input", "tools"),
    is_conversation=True,
    answer_keys=("output",),
    error_event=envelopes.responses_event,
    mark_stop=stops.mark_response,
)
MESSAGES = Api(
    "/v1/messages",
    envelopes.anthropic,
    text_fields=("system", "messages", "tools"),
    is_conversation=True,
    answer_keys=("content",),
    error_event=envelopes.named_event,
    mark_stop=stops.mark_message,
    needs_true_size=True,
)
EMBEDDINGS = Api(
    "/v1/embeddings",
    envelopes.openai,
    text_fields=("input", "messages"),
    answer_keys=("data",),
    sample={"input": "Hi"},
)
# Stands for every path that no other row has.
OTHER = Api("other", envelopes.openai, patterns=("*",))


def helper(name: str, *patterns: str, manages: bool = False) -> Pass:
    """A route that runs no prompt. With `manages`, a write to it changes the server."""
    methods = WRITING_METHODS if manages else ()
    return Pass(Api(name, envelopes.openai, patterns, runs_prompts=False, manages_by=methods))


def management(*patterns: str, methods: tuple[str, ...] = WRITING_METHODS) -> Pass:
    """Routes that run no prompt, and change the server when they get one of these methods."""
    return Pass(Api("other", envelopes.openai, patterns, runs_prompts=False, manages_by=methods))


@cache
def unguarded(*patterns: str) -> Closed:
    """Routes that run a prompt which cannot be counted."""
    return Closed(Api("unguarded", envelopes.openai, patterns))


COUNT_TOKENS = Pass(Api("/v1/messages/count_tokens", envelopes.anthropic, runs_prompts=False))
HELPERS = (helper("/tokenize"), helper("/detokenize"), COUNT_TOKENS)
