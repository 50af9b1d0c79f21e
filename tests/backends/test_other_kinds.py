"""Ollama, llama.cpp, SGLang and TEI in the cases that tests/real cannot arrange or does not reach.

The replies here are cut down from those of the real servers.
"""

import asyncio
import json
import re
import time

import pytest
from aiohttp import web

from admission.backends.watch import Watch
from tests.standins.llamacpp import IMAGE_TOKENS, LlamaCpp
from tests.standins.ollama import Ollama, prints_everything
from tests.standins.others import Generic, Sglang
from tests.support.inprocess import run, soon
from tests.support.requests import CHAT, COMPLETIONS, chat, completion
from tests.support.servers import words

NATIVE = "/api/chat"


@pytest.fixture
async def ollama(aiohttp_raw_server):
    listed = {"name": "smol:latest", "digest": "d", "context_length": 256}
    pages = {
        "/api/version": {"version": "0.32.15"},
        "/v1/models": {"data": [{"id": "smol:latest"}]},
        "/api/tags": {"models": [listed]},
        "/api/ps": {"models": [listed]},
        "/api/show": {"parameters": "num_predict 40"},
        NATIVE: {"prompt_eval_count": 10},
    }

    async def answer(request):
        if request.path == NATIVE and (body := await request.json()).get("messages"):
            if body.get("_debug_render_only"):
                return web.json_response({"_debug_info": {"rendered_template": str(body)}})
            server.chats.append(body)
            if server.replies:
                reply, status = server.replies.pop(0)
                return web.json_response(reply, status=status)
        return web.json_response(
            pages.get(request.path), status=200 if request.path in pages else 404
        )

    server = await aiohttp_raw_server(answer)
    server.url, server.pages = f"http://127.0.0.1:{server.port}", pages
    server.chats, server.replies = [], []
    return server


@pytest.mark.parametrize(
    ("keep_alive", "kept"), [(0, False), ("0s", False), ("5ms", False), ("10m", True), (-1, True)]
)
async def test_the_preflight_keeps_what_would_reload_and_drops_what_would_unload(
    serve, ollama, keep_alive, kept
):
    body = chat(options={"num_batch": 8}, shift=False, keep_alive=keep_alive)
    assert (await (await serve(ollama)).post(NATIVE, body)).status == 200
    preflight, real = ollama.chats
    assert real == body | {"options": {"num_batch": 8, "num_predict": 40}, "truncate": False}
    assert preflight.pop("keep_alive", None) == (keep_alive if kept else None)
    assert preflight == chat(
        options={"num_batch": 8, "num_predict": 1}, shift=False, truncate=False, stream=False
    )


async def test_a_later_ollama_gives_the_true_size_in_its_error(serve, ollama):
    said = '{"error":{"type":"exceed_context_size_error","n_prompt_tokens":700,"n_ctx":256}}'
    ollama.replies = [({"error": said}, 400)]
    reply = await (await serve(ollama)).post(NATIVE, chat())
    assert (reply.code, reply.longest, len(ollama.chats)) == ("context_length_exceeded", 700, 1)


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        ('option "num_ctx" must be of type integer', (400, "invalid_request")),
        ("llama runner process has terminated", (502, "count_failed")),
        ('exceeds the context {"n_prompt_tokens":100}', (422, "context_length_exceeded")),
    ],
)
async def test_whose_fault_a_failed_preflight_is(serve, ollama, said, outcome):
    ollama.replies = [({"error": said}, 500)]
    assert (await (await serve(ollama)).post(NATIVE, chat())).outcome == outcome


async def test_the_release_that_miscounts_is_never_ready(serve, ollama):
    ollama.pages["/api/version"] = {"version": "0.30.0"}
    assert await (await serve(ollama, ready=False)).wait_not_ready("cached tokens")


async def test_a_preflight_on_a_release_that_has_just_been_swapped_in_is_not_believed(
    serve, ollama, monkeypatch
):
    async def never(self):
        await asyncio.Event().wait()

    proxy = await serve(ollama)
    monkeypatch.setattr(Watch, "look", never)
    await proxy.post(NATIVE, chat())
    ollama.pages["/api/version"], ollama.chats = {"version": "0.11.4"}, []
    assert (await proxy.post(NATIVE, chat())).outcome == (503, "not_ready")
    assert [sent["truncate"] for sent in ollama.chats] == [False]


async def test_an_ollama_reply_that_is_billed_below_its_preflight_is_withheld(serve, ollama):
    ollama.replies = [({"prompt_eval_count": size}, 200) for size in (10, 9)]
    assert (await (await serve(ollama)).post(NATIVE, chat())).outcome == (502, "count_mismatch")


async def test_a_model_that_ollama_does_not_run_itself_is_sent_nothing(serve, ollama):
    ollama.pages["/api/tags"]["models"][0] |= {"remote_host": "elsewhere"}
    assert (await (await serve(ollama)).post(NATIVE, chat())).code == "uncountable"
    assert ollama.chats == []


async def test_sglang_has_its_own_length_and_its_own_reading(serve, vllm):
    vllm.answer(
        "/v1/models", {"data": [{"id": "smol", "owned_by": "sglang", "max_model_len": 1024}]}
    )
    vllm.answer("/server_info", {"max_req_input_len": 594})
    proxy = await serve(vllm)
    assert (await proxy.limits())["server"] == "sglang"
    replies = [await proxy.post(COMPLETIONS, completion(words(size))) for size in (593, 594)]
    assert [reply.status for reply in replies] == [200, 422]
    sent = chat(messages=[{"role": "assistant", "reasoning_content": "So."}], tool_choice="none")
    await proxy.post(CHAT, sent | {"add_generation_prompt": False})
    assert vllm.counted()[-1].json == sent
    assert (await proxy.post(CHAT, chat(input_ids=[1]))).code == "uncountable"
    for method in "POST", "PUT":
        assert (await proxy.send(method, "/generate", b"{}")).code == "route_not_guarded"


async def test_tei_is_named_as_unsupported(serve, vllm):
    vllm.answer("/v1/models", {}, 404)
    vllm.answer("/info", {"max_input_length": 512})
    proxy = await serve(vllm, ready=False)
    assert "not supported" in await proxy.wait_not_ready("TEI")
    assert (await proxy.post("/embed", {"inputs": "a"})).outcome == (503, "not_ready")


@pytest.fixture
def ollama_0_24(start):
    return start.server(Ollama(256))


async def test_another_clients_length_is_not_taken_for_the_servers(serve, ollama_0_24):
    def load_it_longer(seen):
        if seen.path == NATIVE and seen.json.get("messages"):
            ollama_0_24.loaded = 8192

    proxy = await serve(ollama_0_24, "--excess-max-tokens", "refuse")
    most = {"num_predict": 250}
    ollama_0_24.afterwards = load_it_longer
    assert (await proxy.verdict(NATIVE, chat(options=most)))["code"] == "max_tokens_too_large"
    assert (await proxy.verdict(NATIVE, chat(options=most | {"num_ctx": 8192})))["admit"]


async def test_a_count_does_not_outlive_the_replacing_of_its_model(serve, ollama_0_24):
    def replace_once_counted(seen):
        if b'"truncate":false' in seen.body:
            ollama_0_24.replace_model(num_ctx=32)

    proxy = await serve(ollama_0_24)
    ollama_0_24.num_ctx, ollama_0_24.afterwards = 256, replace_once_counted
    reply = await proxy.post(NATIVE, chat(words(200), stream=True))
    assert (reply.outcome, ollama_0_24.cuts) == ((503, "not_ready"), 0)


async def test_a_model_with_a_sliding_window_is_left_a_token_to_read(serve, ollama_0_24):
    ollama_0_24.model_info["llama.attention.sliding_window"] = 64
    reply = await (await serve(ollama_0_24)).post(NATIVE, chat(words(99), stream=False))
    preflight = json.loads(ollama_0_24.received("/api/generate")[-1].body)
    assert preflight["prompt"] + "\n" == prints_everything(chat(words(99))["messages"], None)
    assert reply.total == reply.json["prompt_eval_count"]
    chats = [json.loads(seen.body) for seen in ollama_0_24.received(NATIVE)]
    assert sum(bool(one.get("messages")) and "_debug_render_only" not in one for one in chats) == 1


async def test_vllms_rules_do_not_judge_ollamas_requests(serve, ollama_0_24):
    body = chat(chat_template_kwargs={"padding": True}, logits_processors=["x"])
    assert (await (await serve(ollama_0_24)).post(CHAT, body)).status == 200


async def test_an_upload_may_take_longer_than_the_timeout_while_it_goes_on(serve, ollama_0_24):
    def slowly():
        for _ in range(8):
            time.sleep(0.1)
            yield b"weights"

    ollama_0_24.answer(path := "/api/blobs/sha256:00", {}, 201)
    proxy = await serve(ollama_0_24, "--upstream-timeout", 0.4)
    assert (await proxy.post(path, slowly())).status == 201
    assert ollama_0_24.received(path)[0].body == b"weights" * 8


async def test_an_inexact_count_with_no_bill_is_unchecked(serve, start, tmp_path):
    proxy = await serve(start.server(Generic(256)), "--ledger", tmp_path / "run.jsonl")
    assert (await proxy.post(CHAT, chat(stream=True))).status == 200
    await soon(lambda: proxy.events("request"))
    done = await asyncio.to_thread(run, "report", tmp_path / "run.jsonl", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["unchecked"], found["whole"]) == (1, 1, 0)


async def test_an_mlx_model_is_counted_and_its_overflow_has_its_size(serve, ollama):
    ollama.pages["/api/tags"]["models"][0] |= {"details": {"format": "safetensors"}}
    proxy = await serve(ollama)
    assert (await proxy.post(NATIVE, chat())).status == 200
    said = "input length (700 tokens) exceeds the model's maximum context length (256 tokens)"
    ollama.replies = [({"error": said}, 500)]
    assert (await proxy.post(NATIVE, chat())).longest == 700


async def test_an_ollama_newer_than_any_that_was_tested_gets_a_warning(serve, ollama):
    ollama.pages["/api/version"] = {"version": "0.99.0"}
    assert "newer than 0.32" in (await serve(ollama)).events("ready")[0]["warnings"][0]


async def test_a_later_ollamas_limit_on_an_embedding_is_its_batch(serve, ollama_0_24):
    ollama_0_24.version, ollama_0_24.model_info["llama.pooling_type"] = "0.32.15", 1
    proxy = await serve(ollama_0_24)
    ollama_0_24.answer("/api/embed", {"error": "the input length exceeds the context length"}, 400)
    body = {"model": "smol", "input": words(2100), "options": {"num_ctx": 4096}}
    said = (await proxy.post("/api/embed", body)).json["error"]
    assert "at least 2049 tokens where 2048 fit (the model's num_batch)" in said
    assert int(re.search(r'"num_ctx": (\d+), "num_batch": \1', said)[1]) > 2100


async def test_a_later_ollama_joins_a_message_to_the_call_before_it(serve, ollama):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "1"}
    items = [*chat()["messages"], call, {"role": "assistant", "content": "So."}, output]
    body = {"model": "smol", "input": items, "reasoning": {"effort": "xhigh"}}
    await (await serve(ollama)).verdict("/v1/responses", body)
    assert [one["role"] for one in ollama.chats[0]["messages"]] == ["user", "assistant", "tool"]
    assert ollama.chats[0]["think"] == "max"


async def test_an_embedding_is_computed_once(serve, ollama_0_24):
    reply = await (await serve(ollama_0_24)).post(
        "/api/embed", {"model": "smol", "input": ["a", "a a"]}
    )
    assert (len(reply.json["embeddings"]), reply.json["prompt_eval_count"], reply.longest) == (
        2,
        3,
        2,
    )
    sent = [
        text for one in ollama_0_24.received("/api/embed") for text in one.json.get("input", ())
    ]
    assert sorted(sent) == ["a", "a a"]


async def test_no_other_preflight_comes_between_a_preflight_and_its_request(serve, ollama_0_24):
    def slowly(body):
        return native(body) | {"prompt_eval_duration": 10**9}

    native, ollama_0_24._native = ollama_0_24._native, slowly
    proxy = await serve(ollama_0_24)
    bodies = [chat(stream=False, options={"num_ctx": length}) for length in (300, 400, 500)]
    await asyncio.gather(*(proxy.post(NATIVE, body) for body in bodies))
    assert ollama_0_24.loads == 3


async def test_strict_routes_close_whatever_changes_the_server(serve, ollama_0_24):
    proxy = await serve(ollama_0_24, "--strict-routes", "--pass", "/api/copy")
    for method in "DELETE", "PUT", "PATCH":
        assert (await proxy.send(method, "/api/delete")).code == "route_not_guarded"
    assert [
        (await proxy.send(*asked)).status for asked in [("GET", "/api/ps"), ("DELETE", "/api/copy")]
    ] == [200, 404]


@pytest.mark.parametrize(("version", "longest"), [("0.5.23", 593), ("1.0.1", 594)])
async def test_sglangs_limit_is_inclusive_from_1_0_1(serve, start, version, longest):
    sglang = start.server(Sglang(1024))
    sglang.answer("/server_info", {"max_req_input_len": 594, "version": version})
    proxy = await serve(sglang)
    assert (await proxy.verdict(COMPLETIONS, completion(words(600))))["limit"] == longest
    assert ("newer than" in proxy.log_text()) == (longest == 594)
    assert (await proxy.post(CHAT, chat([{"type": "input_audio"}]))).code == "uncountable"


@pytest.mark.parametrize(
    ("fields", "passes"),
    [({"format": "json"}, 2), ({}, 1), ({"format": "json", "think": False}, 1)],
)
async def test_a_thinking_model_that_runs_twice_gets_half_the_room(
    serve, ollama_0_24, fields, passes
):
    ollama_0_24.capabilities.append("thinking")
    verdict = await (await serve(ollama_0_24)).verdict(NATIVE, chat(**fields))
    room = 256 - verdict["prompt_tokens"]
    assert verdict["max_tokens"] == (room if passes == 1 else (room - 32) // 2)


async def test_on_llama_cpp_an_embedding_must_fit_in_one_batch(serve, start):
    server = start.server(LlamaCpp(256))
    server.batch_size = 64
    proxy = await serve(server)
    assert (await proxy.post("/v1/embeddings", {"input": words(64)})).status == 200
    refused = await proxy.verdict("/v1/embeddings", {"input": words(65)})
    assert (refused["limit"], refused["over"]) == (64, 1)
    assert "--ubatch-size 1024 --batch-size 1024" in refused["message"]


async def test_on_llama_cpp_images_are_counted(serve, start):
    text = {"type": "text", "text": "What is this?"}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
    proxy = await serve(start.server(LlamaCpp(256)))
    verdicts = [await proxy.verdict(CHAT, chat([text, *[image] * number])) for number in (0, 1, 3)]
    without, with_one, with_three = (verdict["prompt_tokens"] for verdict in verdicts)
    assert (with_one - without, with_three - without) == (IMAGE_TOKENS, 3 * IMAGE_TOKENS)
    assert [verdict["admit"] for verdict in verdicts] == [True, True, False]
