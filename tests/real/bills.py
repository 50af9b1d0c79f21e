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


def check_counts_equal_bills(proxy, path, spell, streams=True, is_shown=True):
    """On a release whose copies have not been shown right, the usage must first confirm them."""
    for index, body in enumerate(Conversations(6).each(spell)):
        options = {"stream": bool(index % 2), "stream_options": {"include_usage": True}}
        if not is_shown:
            logged(proxy, proxy.post(path, body))
        reply = proxy.post(path, body | options if streams else body)
        assert (reply.status, reply.headers["X-Admission-Exact"]) == (200, None), reply.body
        assert logged(proxy, reply)["billed_tokens"] == reply.total, body


def check_a_stopped_response_is_incomplete(proxy):
    """The prompt leaves room for a few words, and the model would say many more."""
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="unused")
    asked = {"model": "smol", "input": "7 " * 225, "temperature": 0.01}
    whole = client.responses.create(**asked)
    *_, last_event = client.responses.create(**asked, stream=True)
    assert last_event.type == "response.incomplete"
    for response in whole, last_event.response:
        assert response.usage.input_tokens + response.usage.output_tokens == CONTEXT
        assert (response.status, response.incomplete_details.reason) == (
            "incomplete",
            "max_output_tokens",
        )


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
