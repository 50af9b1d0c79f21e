"""Counts against the bills of a vLLM that really generates, and of a shim in front of it.

    pytest tests/real/test_generating.py --generating-vllm URL [--vendor-shim FILE]

The server must serve SmolLM2-135M-Instruct as "smol", with tool calling on, and with
tests/data/probe-template.jinja as its chat template.
"""

import json
import sys
from pathlib import Path

import pytest
from admission.shim import reference_shim
from hypothesis import assume, given, settings

from tests.support import agents, conversations
from tests.support.faults import FAULTS
from tests.support.proxy import Endpoint, eventually
from tests.support.real import serving
from tests.support.requests import (
    CHAT,
    COMPLETIONS,
    RECORDED,
    STATES,
    SYSTEM_ONE,
    chat,
    completion,
    decision,
)
from tests.support.sweep import ALLOW_TOOLS
from tests.support.wire import raw_post


@pytest.fixture(scope="module")
def generating(request):
    return Endpoint(request.config.getoption("--generating-vllm", skip=True))


@pytest.fixture(scope="module")
def proxy(shared, generating):
    return shared.proxy(generating, "--default-max-tokens", 1, *ALLOW_TOOLS)


def billed(reply):
    usage = reply.json["usage"]
    return usage.get("prompt_tokens", usage.get("input_tokens"))


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_the_recorded_cases(proxy, case):
    reply = proxy.post(case["path"], case["body"])
    assert reply.total == billed(reply)


@pytest.mark.parametrize("name", FAULTS)
def test_the_requests_that_are_easy_to_get_wrong(proxy, name):
    """The values are for vLLM 0.32 with the probe template."""
    path, body, outcome, _ = FAULTS[name]
    reply = proxy.post(path, body)
    if name == "not sliced":
        # With no permission to cut, vLLM rejects a text of so many characters before it counts.
        assert (reply.outcome, reply.total) == ((400, None), outcome)
    elif isinstance(outcome, int):
        assert reply.total == billed(reply) == outcome
    else:
        assert reply.outcome == ((422, outcome) if outcome else (400, None))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", agents.codex()),
        ("/v1/messages", agents.claude_code()),
        (CHAT, agents.openai_agent()),
        ("/invocations", chat(max_tokens=1)),
        ("/invocations", completion(max_tokens=1)),
    ],
    ids=range(5),
)
def test_agents_requests_and_invocations(proxy, path, body):
    reply = proxy.post(path, body)
    assert reply.total == billed(reply)


def test_a_messages_overflow_has_its_true_size(proxy):
    reply = proxy.post("/v1/messages", chat("word " * 12000, max_tokens=1))
    assert reply.message.startswith("prompt is too long: 12009 tokens > 8192 maximum")


@pytest.mark.parametrize("page", ["https://app.example", "https://other.example"])
def test_a_refusal_is_readable_by_the_pages_that_the_server_allows(proxy, generating, page):
    """It shows most on a server run with --allowed-origins '["https://app.example"]'."""
    ours, its = (one.post(CHAT, b"{", {"Origin": page}).headers for one in (proxy, generating))
    assert ours["Access-Control-Allow-Origin"] == its["Access-Control-Allow-Origin"]


def as_batch(body):
    return body | {"messages": [body["messages"], chat()["messages"]], "tools": None}


def briefly(body):
    thinking = body.get("thinking", {}).get("type") == "enabled"
    return body | {"max_tokens": 1} | ({"thinking": None} if thinking else {})


@pytest.mark.parametrize(
    ("path", "bodies"),
    [
        (CHAT, conversations.chats),
        (f"{CHAT}/batch", conversations.chats.map(as_batch)),
        ("/v1/responses", conversations.responses),
        ("/v1/messages", conversations.messages.map(briefly)),
    ],
    ids=["chat", "batch", "responses", "messages"],
)
def test_generated_conversations(proxy, path, bodies):
    @settings(max_examples=60)
    @given(bodies)
    def compare(body):
        reply = proxy.post(path, body)
        assume(reply.status == 200)
        assert reply.total == billed(reply)

    compare()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(stream_options={"include_usage": True})),
        (COMPLETIONS, completion(stream_options={"include_usage": True})),
        ("/v1/responses", {"model": "smol", "input": "Hi"}),
        ("/v1/messages", chat()),
    ],
)
def test_the_bill_is_found_in_each_kind_of_stream(proxy, path, body):
    reply = proxy.post(path, body | {"stream": True})
    named = reply.headers["X-Request-Id"]
    (line,) = eventually(lambda: [line for line in proxy.events("request") if line["id"] == named])
    assert line["billed_tokens"] == reply.total


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_engine(proxy, generating, stream):
    def generated():
        return generating.metric("vllm:generation_tokens_total")

    before, asked = generated(), 4000
    body = json.dumps(completion(max_tokens=asked, ignore_eos=True, stream=stream)).encode()
    with proxy.socket() as sock:
        sock.sendall(raw_post(body=body, extra="Content-Type: application/json\r\n"))
        eventually(lambda: generating.metric("vllm:num_requests_running") == 1)
    eventually(lambda: generating.metric("vllm:num_requests_running") == 0)
    assert generated() - before < asked


@pytest.fixture(scope="module")
def deciding(request, shared, generating):
    file = Path(request.config.getoption("--vendor-shim") or reference_shim.__file__)
    with serving(
        [sys.executable, file, "--vllm", generating.url, "--model", "smol"], "/health"
    ) as shim:
        yield shared.proxy(shim, "--shim", file)


@pytest.mark.parametrize("questions", [1, 3])
@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_decisions_are_counted_as_the_shim_bills(deciding, state, questions):
    answer = deciding.post(SYSTEM_ONE, decision(state, questions)).json
    assert answer["_admission"]["shim_accounted_total"] == answer["usage"]["input_tokens"]


def test_a_record_over_the_cap_is_refused_with_an_exact_count(deciding):
    reply = deciding.post(SYSTEM_ONE, decision("a" + " a" * 33_000))
    small = deciding.post(SYSTEM_ONE, decision("a"))
    assert (reply.status, reply.json["max_prompt_tokens"]) == (422, small.longest + 33_000)
