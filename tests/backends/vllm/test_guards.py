"""Every way in which a prompt could be cut, hidden or run uncounted."""

import pytest

from tests.support.requests import CHAT, COMPLETIONS, chat, completion, decision
from tests.support.servers import words

RESPONSES = "/v1/responses"
TWO_PARTS = [{"type": "output_text", "text": "one"}, {"type": "output_text", "text": "two"}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(truncate_prompt_tokens=30)),
        (CHAT, chat(truncate_prompt_tokens="3")),
        (CHAT, chat(truncate_prompt_tokens=True)),
        (CHAT, chat(truncate_prompt_tokens=0)),
        (f"{CHAT}/batch", {"messages": [chat()["messages"]], "truncate_prompt_tokens": 3}),
        (COMPLETIONS, completion(["a", words(9)], truncate_prompt_tokens=8)),
        ("/v1/embeddings", {"input": words(9), "truncate_prompt_tokens": 8}),
        (RESPONSES, {"input": [{"role": "assistant", "content": TWO_PARTS}]}),
        (RESPONSES, {"input": [{"role": "assistant", "content": ["a", {"refusal": "no"}]}]}),
        (CHAT, chat(mm_processor_kwargs={"truncation": True})),
        (CHAT, chat(mm_processor_kwargs={"text_kwargs": {"max_length": 3}})),
        *(
            (path, chat(input="Hi", chat_template_kwargs=switch))
            for path in (CHAT, RESPONSES, "/v1/messages", "/pooling")
            for switch in (
                {"tokenize": True, "truncation": True, "max_length": 3},
                {"padding": "max_length"},
                {"tokenizer_kwargs": {"max_length": 3}},
            )
        ),
    ],
)
async def test_a_request_that_would_drop_input_is_refused(proxy, path, body):
    assert (await proxy.post(path, body)).outcome == (422, "truncation_refused")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(truncate_prompt_tokens=31)),
        (CHAT, chat(truncate_prompt_tokens=31, truncation_side="right")),
        (
            CHAT,
            chat(chat_template_kwargs={"tokenize": False, "truncation": False, "padding": None}),
        ),
        (CHAT, chat(chat_template_kwargs={"tokenize": True, "max_length": 3})),
        (CHAT, chat(truncate_prompt_tokens=-1, max_tokens=8161)),
        (CHAT, chat(truncate_prompt_tokens=None, truncation_side="left")),
        (CHAT, chat(kv_transfer_params={"do_remote_decode": True}, logits_processors=[])),
        (RESPONSES, {"input": "Hi", "truncation": "auto", "previous_response_id": None}),
        ("/v1/messages", chat(max_tokens=1, truncate_prompt_tokens=3)),
    ],
)
async def test_a_switch_that_would_cut_nothing_passes(proxy, path, body):
    assert (await proxy.post(path, body)).status == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}),
        (RESPONSES, {"input": "Hi", "previous_input_messages": [{}]}),
        (RESPONSES, {"input": "Hi", "conversation": "conv_1"}),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("/v1/messages", chat(tools=[{"type": "web_search_20250305", "name": "web_search"}])),
        (COMPLETIONS, completion(prompt_embeds="AAAA")),
        (COMPLETIONS, completion(suffix="end")),
        (CHAT, chat([{"type": "prompt_embeds", "data": "AAAA"}])),
        ("/pooling", {"data": {"anything": 1}}),
        *(
            (path, chat(input="Hi", kv_transfer_params={"prompt_token_ids": [1]}))
            for path in (CHAT, RESPONSES, "/v1/messages")
        ),
    ],
)
async def test_a_hidden_prompt_is_uncountable(proxy, path, body):
    assert (await proxy.post(path, body)).outcome == (422, "uncountable")


@pytest.mark.parametrize(
    ("version", "status"), [("0.31.0", 422), ("dev", 422), ("0.32.0+cpu", 200)]
)
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(truncate_prompt_tokens=-1, max_tokens=8162)),
        (RESPONSES, {"input": "Hi", "truncation": "auto", "max_output_tokens": 8190}),
        (RESPONSES, {"input": "Hi", "truncation": None, "max_output_tokens": 8190}),
    ],
)
async def test_cutting_to_fit_makes_room_for_the_output_only_on_older_vllm(
    serve, vllm, version, status, path, body
):
    vllm.answer("/version", {"version": version})
    reply = await (await serve(vllm)).post(path, body)
    assert reply.outcome == (status, "truncation_refused" if status == 422 else None)


@pytest.mark.parametrize(
    ("path", "body", "whole", "read"),
    [
        (CHAT, chat(words(100), truncate_prompt_tokens=50), 130, 50),
        (COMPLETIONS, completion([1] * 9, truncate_prompt_tokens=8), 9, 8),
        (RESPONSES, {"input": words(9000), "truncation": "auto"}, 9030, 8191),
        ("/v1/embeddings", {"input": words(9000), "truncate_prompt_tokens": -1}, 9000, 8192),
    ],
)
async def test_the_cut_that_the_server_makes_alone_is_prevented(
    proxy, vllm, path, body, whole, read
):
    usage = vllm.post(path, body).json["usage"]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == read
    reply = await proxy.post(path, body)
    assert (reply.status, reply.total) == (422, whole)
    assert [seen.json for seen in vllm.received(path)].count(body) == 1


async def test_logits_processors_must_match_the_pattern_in_full(serve, proxy, vllm):
    assert (
        await proxy.post(CHAT, chat(logits_processors=["mine.Ban"]))
    ).code == "logits_processor_not_allowed"
    allowing = await serve(vllm, "--logits-processor-pattern", r"mine\.[A-Z]\w+|this")
    allowed = ["mine.Ban", {"qualname": "mine.Boost", "args": [1]}, "this"]
    assert (await allowing.post(COMPLETIONS, completion(logits_processors=allowed))).status == 200
    for other in "mine.Ban.os", "mine.Ban\n", "this_other", {"qualname": "os.system"}, {}, 7:
        reply = await allowing.post(CHAT, chat(logits_processors=[*allowed, other]))
        assert reply.outcome == (422, "logits_processor_not_allowed")


@pytest.mark.parametrize(
    "path",
    [
        "/v1/%63ompletions",
        "/v1%2Fcompletions",
        "/v1/completions?x=/health",
        "/v1/completions#x",
        "/v1/completions//",
        "/v1/completions%0A",
        "/v1//completions",
        "/v1/x/../completions",
        "/openai/v1/completions",
        "/a/b/v1/completions",
        "/health/v1/completions",
        "/v1/responses/v1/completions",
        "http://proxy.invalid/v1/completions",
    ],
)
async def test_no_spelling_of_a_counted_route_goes_uncounted(proxy, path):
    assert (await proxy.post(path, completion(words(501)))).outcome == (
        422,
        "context_length_exceeded",
    )


async def test_a_prefix_is_forwarded_unchanged(proxy, vllm):
    vllm.answer("/pre/v1/completions", {})
    assert (await proxy.post("/pre/v1/%63ompletions", completion())).total == 1
    assert vllm.received("/pre/v1/%63ompletions")


@pytest.mark.parametrize(
    "path",
    [
        "/pre/%67enerative_scoring/",
        "/generative_scoring",
        "/cohere/v2/chat",
        "/inference/v1/generate",
        "/v1/audio/transcriptions",
        "/v1/audio/translations",
        "/api/alpha/decisions",
        "/v1/models/smol:predict",
        "/v1/models/smol%3Aexplain",
        "/v2/models/smol/versions/1/infer",
    ],
)
async def test_a_route_that_cannot_be_counted_is_refused_naming_the_flag(proxy, vllm, path):
    reply = await proxy.post(path, completion())
    assert reply.outcome == (403, "route_not_guarded")
    assert f"--pass {path}" in reply.message
    assert not vllm.received(path)


async def test_pass_opens_exactly_the_routes_named(serve, vllm):
    proxy = await serve(vllm, "--pass", "/score", "--pass", "/api/alpha/decisions")
    for path in "/score", "/api/alpha/decisions":
        vllm.answer(path, {"ran": True})
        assert (await proxy.post(path, b"anything")).json == {"ran": True}
    for path in "/v1/score", "/api/alpha/decisionsX", "/rerank":
        assert (await proxy.post(path, {})).status == 403
    assert await proxy.metric("admission_uncounted_posts_total", route="passed") == 2


@pytest.mark.parametrize(
    "path", ["/tokenize", "/v1/responses/resp_1/cancel", "/v1/load_lora_adapter"]
)
async def test_other_posts_are_forwarded_unless_routes_are_strict(serve, proxy, vllm, path):
    strict = await serve(vllm, "--strict-routes")
    passing = await serve(vllm, "--strict-routes", "--pass", path)
    vllm.answer(path, {"count": 0, "tokens": []})
    assert (await proxy.post(path, {})).status == 200
    assert (await strict.post(path, {})).outcome == (403, "route_not_guarded")
    assert (await strict.get("/v1/models")).status == 200
    assert (await passing.post(path, {})).status == 200


@pytest.mark.parametrize("path", [CHAT, "/v1/systemone"])
async def test_pass_opens_a_counted_route_and_the_log_warns(serve, start, vllm, path):
    proxy = await serve(start.shim(vllm), "--cap", 50, "--pass", path)
    reply = await proxy.post(path, chat(words(100)) | decision(words(100)))
    assert (reply.status, reply.headers["X-Admission-Total-Tokens"]) == (200, None)
    assert [event["path"] for event in proxy.events("counted_route_passed")] == [path]
    assert (await proxy.post(f"/pre{CHAT}", chat(words(100)))).status == 422
