"""The real client libraries, through the proxy."""

import anthropic
import openai
import pytest
import typesafe_sdk

from admission.testing.simulator import CANNED
from tests.support import latest_shim
from tests.support.requests import QUESTIONS, chat
from tests.support.servers import words

OVERFLOW = "maximum context length is 2000 tokens"
ASKED = {"urgent": QUESTIONS["urgent"]}


@pytest.fixture(scope="module")
def proxy(shared, shared_vllm):
    return shared.proxy(shared.shim(shared_vllm, prompt={"max_state_tokens": 4000}), "--cap", 2000)


def test_openai(proxy):
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="unused")
    assert client.chat.completions.create(**chat()).choices[0].message.content == CANNED
    chunks = client.chat.completions.create(**chat(), stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks).strip() == CANNED
    with pytest.raises(openai.UnprocessableEntityError, match=OVERFLOW) as refused:
        client.responses.create(model="smol", input=words(2001))
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "input")
    assert refused.value.request_id


def test_openai_decisions(start, vllm):
    proxy = start.proxy(start.shim(vllm, latest_shim), "--cap", 2000)
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="unused")
    asked = {"model": "smol", "questions": [{"type": "predicate", "instructions": "OK?"}]}
    assert client.decisions.create(input="Hi", **asked).usage.input_tokens > 0
    with pytest.raises(openai.UnprocessableEntityError, match=OVERFLOW):
        client.decisions.create(input=words(2001), **asked)


def test_anthropic(proxy):
    client = anthropic.Anthropic(base_url=proxy.url, api_key="unused")
    assert client.messages.create(**chat(), max_tokens=1).content[0].text == CANNED
    with pytest.raises(anthropic.UnprocessableEntityError, match=OVERFLOW):
        client.messages.create(**chat(words(2001)), max_tokens=1)


def test_typesafe_with_its_default_compression(proxy):
    client = typesafe_sdk.TypeSafeClient(base_url=proxy.url, api_key="unused")
    answer = client.system_one(state=words(1500), questions=ASKED)
    assert answer.raw_http_response.request.headers["Content-Encoding"] == "zstd"
    assert 0 < answer.answers["urgent"].noul < 1
    assert answer.request_id
    with pytest.raises(
        typesafe_sdk.TypeSafeError, match="2000-token seat limit; refused, not trimmed"
    ):
        client.system_one(state=words(2001), questions=ASKED)
