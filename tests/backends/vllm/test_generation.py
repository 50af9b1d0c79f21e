"""Counting on vLLM's own routes, with a cap of 500 and a model length of 8,192."""

import json

import pytest

from tests.support.inprocess import soon
from tests.support.requests import CHAT, CHAT_OVERHEAD, COMPLETIONS, RECORDED, chat, completion
from tests.support.servers import words
from tests.support.sweep import ALLOW_TOOLS

recorded = pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
TOO_LONG = words(501)
MESSAGES = [{"role": "user", "content": TOO_LONG}]


def billed(reply):
    usage = reply.json["usage"]
    return usage.get("prompt_tokens", usage.get("input_tokens"))


@recorded
def test_the_simulator_bills_what_the_real_vllm_did(vllm, case):
    assert billed(vllm.post(case["path"], case["body"])) == case["prompt_tokens"]


@recorded
async def test_the_proxy_counts_what_the_real_vllm_billed(serve, vllm, case):
    reply = await (await serve(vllm, *ALLOW_TOOLS)).post(case["path"], case["body"])
    assert (reply.status, reply.total) == (200, case["prompt_tokens"])
    assert "X-Admission-Exact" not in reply.headers


async def test_exactly_the_cap_passes(proxy):
    assert (await proxy.post(CHAT, chat(words(500 - CHAT_OVERHEAD)))).status == 200
    reply = await proxy.post(CHAT, chat(words(501 - CHAT_OVERHEAD)))
    assert (reply.status, reply.longest) == (422, 501)
    assert reply.json["error"] | {"message": ""} == {
        "message": "",
        "type": "invalid_request_error",
        "param": "messages",
        "code": "context_length_exceeded",
    }


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["short", TOO_LONG]}),
        (COMPLETIONS, {"prompt": [1] * 501}),
        (COMPLETIONS, {"prompt": [["1"] * 501]}),
        (COMPLETIONS, {"prompt": TOO_LONG, "messages": [{"role": "user", "content": "decoy"}]}),
        (CHAT, {"messages": MESSAGES, "prompt": "decoy", "stream": True}),
        (f"{CHAT}/batch", {"messages": [chat()["messages"], MESSAGES]}),
        ("/v1/responses", {"input": "Hi", "instructions": TOO_LONG}),
        ("/v1/messages", {"messages": chat()["messages"], "system": TOO_LONG, "max_tokens": 1}),
        ("/v1/embeddings", {"input": ["short", TOO_LONG]}),
        ("/v1/embeddings", {"input": MESSAGES}),
        ("/v1/embeddings", {"messages": [MESSAGES]}),
        ("/v1/embeddings", {"input": "decoy", "messages": MESSAGES}),
        ("/pooling", {"input": [[1] * 501]}),
        ("/classify", {"messages": MESSAGES}),
    ],
)
async def test_a_long_prompt_is_refused_in_every_form(proxy, vllm, path, body):
    assert (await proxy.post(path, {"model": "smol", **body})).outcome == (
        422,
        "context_length_exceeded",
    )
    assert not vllm.received(path)


async def test_several_prompts_report_the_longest_and_the_sum(proxy):
    reply = await proxy.post(COMPLETIONS, completion([words(400), words(300)]))
    assert (reply.longest, reply.total, billed(reply)) == (400, 700, 700)


@pytest.mark.parametrize(
    ("prompt", "total"), [(["12", "13"], 4), (["12", 13], 2), ([12.0, True], 2)]
)
async def test_lists_are_coerced_as_vllm_coerces_them(proxy, prompt, total):
    assert (await proxy.post(f"/admission/check{COMPLETIONS}", completion(prompt))).json[
        "total_tokens"
    ] == total


async def test_generation_needs_room_for_one_token_and_pooling_does_not(serve, start):
    proxy = await serve(start.vllm(100))
    assert (await proxy.post(COMPLETIONS, completion(words(99)))).status == 200
    assert (await proxy.post(COMPLETIONS, completion(words(100)))).status == 422
    assert (await proxy.post("/v1/embeddings", {"input": words(100)})).status == 200
    assert (await proxy.post("/v1/embeddings", {"input": words(101)})).status == 422


async def test_messages_errors_come_in_anthropics_envelope(proxy):
    reply = await proxy.post("/v1/messages", chat(TOO_LONG, max_tokens=1))
    assert reply.json == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": reply.message},
    }


async def test_the_refusal_status_moves_only_refusals_for_length(serve, vllm):
    proxy = await serve(vllm, "--cap", 50, "--refusal-status", 400, "--default-max-tokens", 9)
    assert (await proxy.post(CHAT, chat(TOO_LONG))).outcome == (400, "context_length_exceeded")
    assert (await proxy.post(CHAT, chat(max_tokens=9000))).outcome == (400, "max_tokens_too_large")
    assert (await proxy.post(CHAT, chat(min_tokens=9000))).outcome == (400, "min_tokens_too_large")
    assert (await proxy.post(CHAT, chat(truncate_prompt_tokens=3))).outcome == (
        422,
        "truncation_refused",
    )


async def test_chat_is_sent_to_tokenize_as_the_chat_route_reads_it(proxy, vllm):
    turns = [{"role": "assistant", "content": "4", "reasoning_content": "Add."}]
    await proxy.post(
        CHAT, chat(messages=turns, tools=[], reasoning_effort="low", documents=None, seed=1)
    )
    assert vllm.counted()[-1].json == {
        "model": "smol",
        "messages": [{"role": "assistant", "content": "4", "reasoning": "Add."}],
        "reasoning_effort": "low",
        "chat_template_kwargs": {"reasoning_effort": "low", "enable_thinking": True},
    }


async def test_what_tokenize_says_of_the_clients_mistake_is_relayed(proxy, vllm):
    reply = await proxy.post(CHAT, chat(model="absent"))
    assert (reply.status, reply.json) == (404, vllm.post(CHAT, chat(model="absent")).json)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, b"{", "not JSON"),
        (CHAT, b"\xff\xff\xff\xff", "not JSON"),
        (CHAT, [], "object"),
        (CHAT, {"messages": "Hi"}, "messages"),
        (CHAT, chat("\ud83d"), "surrogate"),
        (CHAT, chat(max_tokens=12.5), "max_tokens"),
        (COMPLETIONS, completion([]), "prompt"),
        (COMPLETIONS, completion(["a", 1]), "prompt"),
        (COMPLETIONS, completion(["a"] * 1025), "1025 prompts; the limit is 1024"),
        (f"{CHAT}/batch", {"messages": [MESSAGES] * 1025}, "limit is 1024"),
        ("/v1/responses", {"input": [{"content": "no role"}]}, "input"),
        ("/v1/embeddings", {}, "input"),
    ],
)
async def test_bad_input_is_a_400_that_names_the_cause(proxy, path, body, named):
    reply = await proxy.post(path, body)
    assert reply.outcome == (400, "invalid_request")
    assert named in reply.message


@pytest.mark.parametrize("stream", [False, True])
async def test_a_different_bill_is_logged_and_measured_but_the_reply_goes_on(serve, vllm, stream):
    proxy = await serve(vllm)
    options = {"stream": stream, "stream_options": {"include_usage": True}}
    await proxy.post(CHAT, chat(**options))
    assert (await soon(lambda: proxy.events("request")))[0]["billed_tokens"] == 31
    assert await proxy.metric("admission_count_mismatches_total") == 0

    usage = json.dumps({"usage": {"prompt_tokens": 40}}).encode()
    sent = b"data: " + usage + b"\n\ndata: [DONE]\n\n" if stream else usage
    vllm.answer(CHAT, sent, content_type="text/event-stream" if stream else "application/json")
    assert (await proxy.post(CHAT, chat(**options))).body == sent
    (event,) = await soon(lambda: proxy.events("count_mismatch"))
    assert (event["counted"], event["billed"]) == (31, 40)
    assert await proxy.metric("admission_count_mismatches_total", route=CHAT) == 1


async def test_there_is_no_cap_unless_one_is_asked_for_or_a_shim_is_behind(serve, start):
    vllm, body = start.vllm(131072), chat(words(35_000), max_tokens=16384)
    assert (await (await serve(vllm)).post(CHAT, body)).status == 200
    refused = await (await serve(start.shim(vllm))).verdict(CHAT, body)
    assert (refused["code"], refused["limit"]) == ("context_length_exceeded", 32000)
