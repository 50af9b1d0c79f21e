"""Servers that start late, die, hang, answer garbage, or come back changed."""

import asyncio
import http.client
import json

import pytest
from aiohttp import web

from admission.backends import hangs
from tests.standins.llamacpp import LlamaCpp
from tests.standins.others import Sglang
from tests.standins.vllm import Vllm
from tests.support.inprocess import soon
from tests.support.proxy import Endpoint, eventually
from tests.support.requests import CHAT, COMPLETIONS, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import words
from tests.support.wire import IDS, Generation, answer_raw, raw_post, read_reply

DOWN = [(502, "upstream_unreachable"), (502, "count_failed"), (503, "not_ready")]


async def hang(request):
    await asyncio.sleep(3600)


async def test_servers_that_start_late_are_waited_for(serve, start):
    vllm = start.vllm(start=False)
    shim = start.shim(vllm)
    shim.stop()
    proxy = await serve(shim, ready=False)
    await proxy.wait_not_ready(f"cannot connect to {shim.url}")
    reply = await proxy.post(SYSTEM_ONE, decision())
    assert (reply.outcome, reply.headers["Retry-After"]) == ((503, "not_ready"), "1")
    assert ((await proxy.get("/healthz")).status, await proxy.metric("admission_ready")) == (200, 0)
    shim.start()
    await proxy.wait_not_ready(vllm.url)
    vllm.start()
    assert (await (await proxy.wait_ready()).post(SYSTEM_ONE, decision())).status == 200
    assert await proxy.metric("admission_ready") == 1


async def test_a_shim_that_is_down_gives_an_error_and_generation_goes_on(serve, start, vllm):
    shim = start.shim(vllm)
    proxy = await serve(shim)
    shim.stop()
    assert (await proxy.post(SYSTEM_ONE, decision())).outcome in DOWN
    await proxy.wait_not_ready(shim.url)
    assert (await proxy.post(CHAT, chat())).status == 200
    shim.start()
    assert (await (await proxy.wait_ready()).post(SYSTEM_ONE, decision())).status == 200


async def test_readiness_follows_vllm_though_the_shim_says_all_is_well(serve, start):
    vllm = start.vllm()
    shim = start.shim(vllm)
    proxy = await serve(shim)
    vllm.stop()
    assert (await proxy.post(SYSTEM_ONE, decision())).outcome in DOWN
    await proxy.wait_not_ready(vllm.url)
    assert shim.get("/health").status == 200
    vllm.start()
    assert (await (await proxy.wait_ready()).post(SYSTEM_ONE, decision())).status == 200


def test_vllm_dying_in_mid_stream_cuts_the_stream(start):
    vllm = start.vllm()
    proxy = start.proxy(vllm)
    Generation(vllm)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        reply = read_reply(sock)
        vllm.stop()
        with pytest.raises(http.client.IncompleteRead):
            reply.read()
    assert eventually(lambda: proxy.events("request"))[0]["code"] == "upstream_unreachable"


async def test_a_shim_dying_in_mid_reply_is_a_502(serve, start, vllm):
    shim = start.shim(vllm)
    proxy = await serve(shim)

    def half_a_reply(handler):
        handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"answers"')
        handler.close_connection = True

    shim.handler.do_POST = half_a_reply
    assert (await proxy.post(SYSTEM_ONE, decision())).outcome == (502, "upstream_unreachable")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"<html>", 200),
        ({"count": 1}, 200),
        ({"count": 1, "tokens": [1, 2, 3]}, 200),
        ({"count": 1, "tokens": ["a"]}, 200),
        ({"error": {"message": "oops"}}, 500),
    ],
)
async def test_garbage_from_tokenize_lets_nothing_through(serve, vllm, body, status):
    proxy = await serve(vllm)
    vllm.answer("/tokenize", body, status)
    assert (await proxy.post(CHAT, chat())).outcome == (502, "count_failed")
    await proxy.wait_not_ready("/tokenize")
    assert not vllm.received(CHAT)
    vllm.instead.clear()
    assert (await (await proxy.wait_ready()).post(CHAT, chat())).status == 200


async def test_a_hung_vllm_times_out_and_is_not_ready(serve, vllm):
    proxy = await serve(vllm, "--upstream-timeout", 1)
    vllm.instead["/tokenize"] = hang
    assert (await proxy.post(CHAT, chat())).outcome == (504, "upstream_timeout")
    vllm.instead["/health"] = hang
    await proxy.wait_not_ready("/health was silent")
    assert not vllm.received(CHAT)


async def test_a_count_is_retried_when_its_connection_closes(serve, vllm):
    proxy = await serve(vllm)

    async def close_once(request):
        del vllm.instead["/tokenize"]
        request.transport.close()
        return web.Response()

    vllm.instead["/tokenize"] = close_once
    assert (await proxy.post(CHAT, chat())).status == 200
    answer_raw(vllm, b"", "/tokenize")
    assert (await proxy.post(CHAT, chat())).outcome == (502, "count_failed")
    assert len(vllm.received(CHAT)) == 1


async def test_a_missing_tokenize_names_the_flag(serve, vllm):
    vllm.answer("/tokenize", {"detail": "Not Found"}, 404)
    proxy = await serve(vllm, ready=False)
    await proxy.wait_not_ready("--tokenizer")
    reply = await proxy.post(COMPLETIONS, IDS)
    assert (reply.outcome, "--tokenizer" in reply.message) == ((503, "not_ready"), True)


async def test_a_changed_model_length_applies_to_the_very_next_request(serve, start):
    vllm = start.vllm(1000)
    proxy, request = await serve(vllm), completion(words(500))
    vllm.max_model_len = 400
    assert (await proxy.post(COMPLETIONS, request)).status in (422, 503)
    assert not vllm.received(COMPLETIONS)
    vllm.max_model_len = 1000

    async def answered():
        return (await proxy.post(COMPLETIONS, request)).status == 200

    await soon(answered)


async def test_a_shim_that_comes_back_with_a_lower_limit_gets_no_cut_answer_through(
    serve, start, vllm
):
    shim = start.shim(vllm)
    proxy, request = await serve(shim), decision(words(200))
    assert (await proxy.post(SYSTEM_ONE, request)).status == 200
    shim.stop()
    shim.config["prompt"]["max_state_tokens"] = 100
    shim.start()

    async def refused():
        reply = await proxy.post(SYSTEM_ONE, request)
        assert reply.status != 200
        return reply.json.get("cap")

    assert await soon(refused) == 100


async def test_a_shim_whose_prompt_changes_unseen_is_not_ready_after_one_mismatch(
    serve, start, vllm
):
    shim = start.shim(vllm)
    proxy = await serve(shim)
    shim.shim.contract.system += " Think hard."
    assert (await proxy.post(SYSTEM_ONE, decision())).outcome == (502, "count_mismatch")
    assert await proxy.wait_not_ready("--shim-config")


async def test_a_vllm_that_comes_back_with_another_model_is_not_ready_for_the_shim(serve, start):
    vllm = start.vllm()
    proxy = await serve(start.shim(vllm))
    vllm.model = "another"
    assert (await proxy.post(SYSTEM_ONE, decision())).outcome == (503, "not_ready")
    await proxy.wait_not_ready("smol")
    vllm.model = "smol"
    assert (await (await proxy.wait_ready()).post(SYSTEM_ONE, decision())).status == 200


@pytest.fixture
def short_hangs(monkeypatch):
    monkeypatch.setattr(hangs, "OVERDUE_SECONDS", 0.1)
    monkeypatch.setattr(hangs, "TINY_COUNT_SECONDS", 0.5)


@pytest.mark.parametrize("kind", [Vllm, LlamaCpp, Sglang])
async def test_a_count_that_hangs_fails_readiness_until_one_is_answered(
    serve, start, short_hangs, kind
):
    server = start.server(kind(512))
    proxy = await serve(server)
    server.instead["/tokenize"] = hang
    with Endpoint(proxy.url).socket() as sock:
        sock.sendall(raw_post(body=json.dumps(completion()).encode()))
        await proxy.wait_not_ready("/tokenize hangs")
    await asyncio.sleep(1.5)  # the client has left, and the route still hangs
    assert await proxy.metric("admission_ready") == 0
    assert ["restart" in line["reason"] for line in proxy.events("not_ready")] == [True]
    server.instead.clear()
    await proxy.wait_ready()


async def test_one_slow_count_among_others_is_no_hang(serve, vllm, short_hangs):
    async def slow_for_one(request):
        if b"slowly" in await request.read():
            await asyncio.sleep(2)
        return await vllm.handle(request)

    proxy = await serve(vllm)
    vllm.instead["/tokenize"] = slow_for_one
    assert (await proxy.post(COMPLETIONS, completion("slowly"))).status == 200
    assert not proxy.events("not_ready")


@pytest.mark.parametrize("status", [500, 503])
@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ({"error": {"message": "It choked on SECRET"}}, "application/json"),
        ({"detail": "It choked on SECRET"}, "application/json"),
        (b"It choked\non SECRET", "text/plain"),
    ],
)
async def test_the_servers_reason_goes_to_the_client_and_not_to_the_log(
    serve, vllm, status, body, content_type
):
    async def failing(request):
        if b"SECRET" not in await request.read():
            return await vllm.handle(request)
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        return web.Response(body=raw, status=status, content_type=content_type)

    proxy = await serve(vllm)
    vllm.instead["/tokenize"] = failing
    assert "It choked on SECRET" in (await proxy.post(CHAT, chat("SECRET"))).message
    (line,) = await soon(lambda: proxy.events("request"))
    assert line["reason"].endswith(f"answered {status}")


async def test_the_reason_for_ill_health_is_in_readyz(serve, vllm):
    vllm.answer("/health", {"error": "The engine died."}, 500)
    assert await (await serve(vllm, ready=False)).wait_not_ready("answered 500: The engine died.")
