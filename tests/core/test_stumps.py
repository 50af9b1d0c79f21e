"""On a server that slides, no answer is left as a stump, and no large limit is refused."""

from functools import partial

import pytest

from admission.config.policy import Policy
from admission.config.sources import load_settings
from admission.core.limits import Window
from tests.contract.requests import request_for
from tests.standins.llamacpp import LlamaCpp
from tests.standins.ollama import Ollama
from tests.support.requests import CHAT, chat
from tests.support.servers import words

LENGTH, SIXTEENTH = 512, 32
TOO_LONG = (422, "context_length_exceeded")


@pytest.fixture(params=[Ollama, LlamaCpp])
def server(request, start):
    return start.server(request.param(LENGTH))


async def leaving(proxy, path, room, limit=None):
    """Send a prompt that leaves so many tokens for the answer."""
    overhead = (await proxy.verdict(path, request_for(path, "a")))["prompt_tokens"] - 1
    return await proxy.post(path, request_for(path, words(LENGTH - room - overhead), limit=limit))


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("limit", [None, 4096])
async def test_a_prompt_must_leave_a_sixteenth_of_the_context(serve, server, path, limit):
    proxy = await serve(server)
    assert (await leaving(proxy, path, SIXTEENTH - 1, limit)).outcome == TOO_LONG
    reply = await leaving(proxy, path, SIXTEENTH, limit)
    assert (reply.status, reply.headers["X-Admission-Max-Tokens"]) == (200, str(SIXTEENTH))


async def test_a_client_that_asks_for_less_needs_only_that(serve, server):
    proxy = await serve(server)
    assert (await leaving(proxy, CHAT, 5, limit=5)).status == 200
    assert (await leaving(proxy, CHAT, 4, limit=5)).outcome == TOO_LONG


async def test_a_limit_of_zero_on_llama_cpp_needs_one_token(serve, start):
    proxy = await serve(start.server(LlamaCpp(LENGTH)))
    body = {"prompt": words(LENGTH - 1), "n_predict": 0}
    assert (await proxy.post("/completion", body)).status == 200


async def test_the_flags_restore_the_older_rules(serve, server):
    proxy = await serve(server, "--min-output-tokens", 1, "--excess-max-tokens", "refuse")
    assert (await leaving(proxy, CHAT, 1)).status == 200
    assert (await proxy.post(CHAT, chat(max_tokens=4096))).code == "max_tokens_too_large"


async def test_the_limits_say_which_rule_is_in_force(serve, server, vllm):
    for behind, rule in (server, "clamp"), (vllm, "refuse"):
        limits = (await (await serve(behind)).limits())["limits"]
        assert limits["excess_max_tokens"] == {"value": rule, "source": "default"}


def test_a_long_context_keeps_no_more_than_2048_tokens_free():
    assert Policy(load_settings({})).limits(Window(131072), slides=True).min_output == 2048


@pytest.mark.parametrize("make", [Ollama, LlamaCpp, partial(LlamaCpp, build=5649)])
@pytest.mark.parametrize("older", [{}, {"max_tokens": 100}])
async def test_max_completion_tokens_is_honoured(serve, start, make, older):
    proxy = await serve(start.server(make(LENGTH)))
    reply = await proxy.post(CHAT, chat(max_completion_tokens=3, **older))
    assert reply.json["usage"]["completion_tokens"] == 3


async def test_a_lower_max_tokens_still_holds_where_only_that_is_read(serve, start):
    proxy = await serve(start.server(Ollama(LENGTH)))
    reply = await proxy.post(CHAT, chat(max_completion_tokens=100, max_tokens=3))
    assert reply.json["usage"]["completion_tokens"] == 3
