"""LiteLLM and LangChain take our overflow for one, and nothing else (`make test-vllm`)."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.proxy import ROOT
from tests.support.requests import CHAT, CHAT_OVERHEAD, chat
from tests.support.servers import words
from tests.support.wire import answer_raw

KEY = "sk-test"


@pytest.fixture(scope="module")
def ask():
    command = [ROOT / ".venv-clients/bin/python", Path(__file__).with_name("ask_frameworks.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as clients:

        def ask(proxy, content="Hi", key=KEY, **fields):
            request = [proxy.url, key, chat(content)["messages"], fields]
            print(json.dumps(request), file=clients.stdin, flush=True)
            return set(json.loads(clients.stdout.readline()))

        yield ask


@pytest.fixture(scope="module", params=[422, 400])
def proxy(request, shared, shared_vllm):
    shapes = ("--warmup-prompt-lens", "64,128", "--warmup-new-tokens", "5000,20")
    guards = ("--api-key", KEY, "--max-body-bytes", 50_000, "--refusal-status", request.param)
    return shared.proxy(shared_vllm, *shapes, *guards)


def test_a_request_that_fits_is_answered(ask, proxy):
    assert ask(proxy) == {"answer"}


# A count of 429 must not be read as a rate limit.
@pytest.mark.parametrize("size", [200, 429])
def test_an_overflow_is_recognised(ask, proxy, size):
    assert ask(proxy, words(size - CHAT_OVERHEAD)) == {"overflow"}


def test_an_output_limit_that_a_shorter_prompt_would_allow_is_an_overflow(ask, proxy):
    assert ask(proxy, words(70), max_tokens=100) == {"overflow"}


@pytest.mark.parametrize(
    "request_",
    [
        {"max_tokens": 5001},
        {"min_tokens": 5001},
        {"truncate_prompt_tokens": 3},
        {"chat_template_kwargs": {"truncation": True}},
        {"logits_processors": ["mine.Ban"]},
        {"kv_transfer_params": {"prompt_token_ids": [1]}},
        {"max_tokens": "many"},
        {"key": "wrong"},
        {"content": "x" * 60_000},
    ],
    ids=range(9),
)
def test_no_other_refusal_is_taken_for_one(ask, proxy, request_):
    assert {outcome[:7] for outcome in ask(proxy, **request_)} == {"error 4"}


def test_no_failure_is_taken_for_one(ask, start, vllm):
    down, full = (
        start.proxy(start.vllm(start=False), ready=False),
        start.proxy(vllm, "--max-buffered-bytes", 1),
    )
    broken = start.proxy(vllm)
    answer_raw(vllm, b"", CHAT)
    for proxy in down, full, broken:
        assert {outcome[:7] for outcome in ask(proxy, seed=1)} == {"error 5"}
    vllm.answer("/tokenize", {}, 500)
    assert {outcome[:7] for outcome in ask(broken, seed=1)} == {"error 5"}
