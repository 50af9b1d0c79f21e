"""The proxy's verdicts against the usage of Ollama and llama.cpp (`make test-drift`).

Neither publishes a schema, so the requests are made from those of OpenAI's and Anthropic's SDKs.
"""

import json
import random

import pytest
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from admission.apis.common import CHAT, MESSAGES, RESPONSES
from admission.apis.replies import usage_in
from tests.drift import judging, known
from tests.drift.making import Maker
from tests.support import gguf, tinymodels
from tests.support.real import real_template

_APIS = {
    CHAT: CompletionCreateParamsNonStreaming,
    RESPONSES: ResponseCreateParamsNonStreaming,
    MESSAGES: MessageCreateParamsNonStreaming,
}
_CONTEXT = 8192


class AnyIfUnknown(GenerateJsonSchema):
    """The SDKs also take files and paths for some strings."""

    def handle_invalid_for_json_schema(self, schema, error_info):
        return {"type": "string"}


@pytest.fixture(scope="module", params=["ollama", "llama.cpp"])
def server(request):
    if request.param == "ollama":
        version = request.config.getoption("--drift-ollama")
        running = gguf.ollama(version, _CONTEXT)
    else:
        version = request.config.getoption("--drift-llama-cpp")
        flags = "--chat-template-file", real_template("qwen3"), "--ctx-size", 2 * _CONTEXT
        silent = gguf.tiny(tinymodels.write_llama, (), "<|im_end|>")
        running = gguf.llama_cpp(version, *flags, model=silent)
    with running as server:
        if request.param == "ollama":
            gguf.create(server, "drift", template=gguf.PRINTS_ALL)
        server.name = f"{request.param} {version}"
        yield server


class Usage:
    """The oracle. A text is read if making it longer makes the usage larger."""

    def __init__(self, session, url, api):
        self._session, self._url, self._api = session, url, api
        self._random = random.Random(0)
        self._latest = None

    def completed(self, path, body):
        limit = "max_output_tokens" if self._api is RESPONSES else "max_tokens"
        return body | {"model": "drift", limit: 1}

    async def tokens(self, path, body):
        self._latest = await self._usage(path, body)
        return self._latest

    async def unread(self, path, body, words):
        """Each try runs the model, so only one of the words is tried."""
        if not words:
            return set()
        word = self._random.choice(words)
        longer = json.loads(json.dumps(body).replace(word, f"{word}_and_7_more"))
        return {word} if await self._usage(path, longer) == self._latest else set()

    async def _usage(self, path, body):
        async with self._session.post(self._url + path, json=body) as reply:
            if reply.status != 200:
                return None
            return usage_in(await reply.json(content_type=None), self._api) or None


@pytest.mark.parametrize("api", _APIS, ids=lambda api: api.name)
async def test_the_copies(server, session, gate_for, api, requests, seed):
    config = ConfigDict(arbitrary_types_allowed=True)
    schema = TypeAdapter(list[_APIS[api]], config=config).json_schema(schema_generator=AnyIfUnknown)
    maker, oracle = Maker(schema["$defs"], seed), Usage(session, server.url, api)
    gates = [await gate_for(server.url)]
    found = await judging.run(maker, schema["items"], api.name, gates, oracle, requests)
    judging.report(f"{server.name}, {api.name}", found)


async def test_a_past_web_search_is_read_by_ollama(server, session, gate_for):
    if not server.name.startswith("ollama"):
        pytest.skip("llama.cpp leaves it out")
    oracle, path = Usage(session, server.url, MESSAGES), MESSAGES.name
    body = oracle.completed(path, known.AFTER_A_WEB_SEARCH)
    truth = await oracle.tokens(path, body)
    assert (
        await judging.outcome_of(await gate_for(server.url), oracle, path, body, truth) == "exact"
    )
