"""What the tests on Ollama and on llama.cpp both check."""

import anthropic
import openai
import pytest

from tests.support.gguf import CONTEXT
from tests.support.plain_conversations import Conversations
from tests.support.proxy import eventually
from tests.support.requests import chat
from tests.support.servers import words


def logged(proxy, reply):
    named = reply.headers["X-Request-Id"]
    (line,) = eventually(lambda: [line for line in proxy.events("request") if line["id"] == named])
    return line


def check_counts_equal_bills(proxy, path, spell, streams=True):
    for index, body in enumerate(Conversations(6).each(spell)):
        options = {"stream": bool(index % 2), "stream_options": {"include_usage": True}}
        reply = proxy.post(path, body | options if streams else body)
        assert (reply.status, reply.headers["X-Admission-Exact"]) == (200, None), reply.body
        assert logged(proxy, reply)["billed_tokens"] == reply.total, body


def check_the_sdks(proxy, *, has_messages):
    overflow, long = f"maximum context length is {CONTEXT} tokens", chat(words(CONTEXT))
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="unused")
    assert client.chat.completions.create(**chat(), max_tokens=2).usage.prompt_tokens > 0
    assert list(client.chat.completions.create(**chat(), max_tokens=2, stream=True))
    with pytest.raises(openai.UnprocessableEntityError, match=overflow):
        client.chat.completions.create(**long)
    if has_messages:
        client = anthropic.Anthropic(base_url=proxy.url, api_key="unused")
        assert client.messages.create(**chat(), max_tokens=2).usage.output_tokens > 0
        with pytest.raises(anthropic.UnprocessableEntityError, match=overflow):
            client.messages.create(**long, max_tokens=2)
