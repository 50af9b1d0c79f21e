"""Counts against the usage of a vLLM that serves decisions itself.

    pytest tests/real/test_deciding.py --deciding-vllm URL

The server must serve a model for which it has /v1/systemone, such as a Qwen3, as "smol".
"""

import pytest
from hypothesis import given, settings

from tests.support.decisions import ON_EVERY_SHIM, decisions
from tests.support.proxy import Endpoint
from tests.support.requests import SYSTEM_ONE, decision
from tests.support.servers import words

YES_OR_NO = {"late": {"type": "noul", "instructions": "Is it late?"}}


@pytest.fixture(scope="module")
def deciding(request):
    url = request.config.getoption("--deciding-vllm")
    if not url:
        pytest.skip("needs --deciding-vllm")
    return Endpoint(url)


@pytest.fixture(scope="module")
def proxy(shared, deciding):
    return shared.proxy(deciding)


@settings(max_examples=500)
@given(body=decisions())
def test_decisions_are_counted_at_exactly_their_usage(proxy, body):
    reply = proxy.post(SYSTEM_ONE, body)
    assert reply.status == 200, reply.message
    assert reply.total == reply.json["usage"]["input_tokens"]
    assert "X-Admission-Exact" not in reply.headers


def test_a_state_is_refused_just_where_the_server_stops_reading_it_whole(proxy, deciding):
    def asking(size):
        return {"state": words(size), "questions": YES_OR_NO}

    length = deciding.get("/v1/models").json["data"][0]["max_model_len"]
    around = proxy.post(SYSTEM_ONE, asking(1)).longest - 1
    for tokens in length - 1, length, length + 1:
        direct = deciding.post(SYSTEM_ONE, asking(tokens - around))
        is_whole = direct.status == 200 and direct.json["usage"]["input_tokens"] == tokens
        assert proxy.post(SYSTEM_ONE, asking(tokens - around)).status == (200 if is_whole else 422)


def test_a_field_that_no_prompt_holds_never_gets_an_answer(proxy):
    for name in "context", "instruction", "a state given twice":
        body = ON_EVERY_SHIM[name].body
        assert proxy.post(SYSTEM_ONE, body).status in (400, 422)
    assert proxy.post(SYSTEM_ONE, decision(questions=1)).status == 200
