"""Output limits on the wire, with shapes of (64, 200) and (128, 20)."""

import json

import pytest

from tests.support.requests import CHAT, COMPLETIONS, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import words

SHAPES = {"VLLM_SPYRE_WARMUP_PROMPT_LENS": "64,128", "VLLM_SPYRE_WARMUP_NEW_TOKENS": "200,20"}


@pytest.fixture
async def proxy(serve, shared_vllm):
    return await serve(shared_vllm, env=SHAPES)


@pytest.fixture
async def clamping(serve, shared_vllm):
    return await serve(shared_vllm, "--excess-max-tokens", "clamp", env=SHAPES)


@pytest.mark.parametrize(
    ("path", "body", "written"),
    [
        (CHAT, chat(), {"max_tokens": 200}),
        (CHAT, chat(words(50), max_tokens=None), {"max_tokens": 20}),
        (CHAT, chat(max_completion_tokens=None), {"max_tokens": 200, "max_completion_tokens": 200}),
        (
            f"{CHAT}/batch",
            {"messages": [chat()["messages"], chat(words(50))["messages"]]},
            {"max_tokens": 20},
        ),
        (COMPLETIONS, completion(), {"max_tokens": 16}),
        (COMPLETIONS, completion(min_tokens="30"), {"max_tokens": 30}),
        (COMPLETIONS, completion(max_completion_tokens=999), {"max_tokens": 16}),
        ("/v1/responses", {"input": "Hi", "max_tokens": 3}, {"max_output_tokens": 200}),
        ("/v1/messages", chat(), {"max_tokens": 200}),
    ],
)
async def test_an_unset_limit_is_filled_in_and_a_header_says_so(proxy, vllm, path, body, written):
    reply = await proxy.post(path, body)
    assert vllm.received(path)[0].json == body | written
    assert {int(reply.headers["X-Admission-Max-Tokens"])} == set(written.values())


@pytest.mark.parametrize("limit", [200, 200.0, "200", " 2_00 ", "200.0", True])
async def test_a_limit_that_fits_goes_on_byte_for_byte(proxy, vllm, limit):
    raw = json.dumps(chat(max_tokens=limit), indent=3).encode()
    assert "X-Admission-Max-Tokens" not in (await proxy.post(CHAT, raw)).headers
    assert vllm.received(CHAT)[0].body == raw


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 201},
        {"max_tokens": "201"},
        {"max_tokens": 201.0},
        {"max_tokens": 1, "max_completion_tokens": 201},
    ],
)
async def test_an_excess_is_refused_or_clamped(proxy, clamping, vllm, fields):
    reply = await proxy.post(CHAT, chat(**fields))
    assert reply.outcome == (422, "max_tokens_too_large")
    assert reply.json["error"]["param"] == list(fields)[-1]
    assert (await clamping.post(CHAT, chat(**fields))).headers["X-Admission-Max-Tokens"] == "200"
    assert [seen.json for seen in vllm.received(CHAT)] == [chat(**dict.fromkeys(fields, 200))]


async def test_a_clamp_never_goes_below_a_thinking_budget(clamping):
    reply = await clamping.post(
        "/v1/messages", chat(max_tokens=2000, thinking={"type": "enabled", "budget_tokens": 200})
    )
    assert reply.outcome == (422, "min_tokens_too_large")
    assert "budget_tokens" in reply.message


async def test_a_rewrite_changes_nothing_else_that_the_server_reads(proxy, vllm):
    odd = '"z":{"b":NaN,"a":1e400,"c":1.0},'
    odd += '"big":123456789012345678901234567890,"user":"\\ud800é","z2":1,"z2":2,'
    raw = ("{" + odd + json.dumps(chat())[1:]).encode("utf-8-sig")
    await proxy.post(CHAT, raw)
    assert repr(vllm.received(CHAT)[0].json) == repr(json.loads(raw) | {"max_tokens": 200})


async def test_a_prompt_that_fits_no_shape_is_an_overflow(proxy):
    assert (await proxy.post(COMPLETIONS, completion(words(128)))).status == 200
    assert (await proxy.post(COMPLETIONS, completion(words(129)))).outcome == (
        422,
        "context_length_exceeded",
    )


async def test_shapes_bound_decisions_too(serve, start, vllm):
    proxy = await serve(start.shim(vllm), env=SHAPES)
    assert (await proxy.post(SYSTEM_ONE, decision(words(100)))).json["cap"] == 128


async def test_continuous_batching_pads_to_blocks(serve, vllm):
    proxy = await serve(vllm, env={**SHAPES, "VLLM_SPYRE_USE_CB": "1"})
    assert (await proxy.post(CHAT, chat(words(35)))).headers["X-Admission-Max-Tokens"] == str(
        8192 - 128
    )


async def test_sendnn_shapes_limit_pooling_alone(serve, vllm):
    proxy = await serve(vllm, env={"SENDNN_INFERENCE_WARMUP_PROMPT_LENS": "64,128"})
    assert (await proxy.post("/v1/embeddings", {"input": words(128)})).status == 200
    assert (await proxy.post("/v1/embeddings", {"input": words(129)})).status == 422
    reply = await proxy.post(COMPLETIONS, completion(words(129)))
    assert (reply.status, reply.headers["X-Admission-Max-Tokens"]) == (200, None)


async def test_spyres_pooling_shapes_need_no_output_lengths(serve, vllm):
    proxy = await serve(vllm, env={"VLLM_SPYRE_WARMUP_PROMPT_LENS": "64,512"})
    replies = [await proxy.post("/v1/embeddings", {"input": words(size)}) for size in (512, 513)]
    assert [reply.status for reply in replies] == [200, 422]
