"""Servers that start late, die, hang, answer garbage, or come back changed."""

import asyncio
import http.client

import pytest
from aiohttp import web

from tests.support.proxy import eventually
from tests.support.requests import CHAT, COMPLETIONS, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import words
from tests.support.wire import IDS, Generation, answer_raw, raw_post, read_reply

DOWN = [(502, "upstream_unreachable"), (502, "count_failed"), (503, "not_ready")]


async def hang(request):
    await asyncio.sleep(3600)


def test_servers_that_start_late_are_waited_for(start):
    vllm = start.vllm(start=False)
    shim = start.shim(vllm)
    shim.stop()
    proxy = start.proxy(shim, ready=False)
    proxy.wait_not_ready(f"cannot connect to {shim.url}")
    reply = proxy.post(SYSTEM_ONE, decision())
    assert (reply.outcome, reply.headers["Retry-After"]) == ((503, "not_ready"), "1")
    assert (proxy.get("/healthz").status, proxy.metric("admission_ready")) == (200, 0)
    shim.start()
    proxy.wait_not_ready(vllm.url)
    vllm.start()
    assert proxy.wait_ready().post(SYSTEM_ONE, decision()).status == 200
    assert proxy.metric("admission_ready") == 1


def test_a_shim_that_is_down_gives_an_error_and_generation_goes_on(start, vllm):
    shim = start.shim(vllm)
    proxy = start.proxy(shim)
    shim.stop()
    assert proxy.post(SYSTEM_ONE, decision()).outcome in DOWN
    proxy.wait_not_ready(shim.url)
    assert proxy.post(CHAT, chat()).status == 200
    shim.start()
    assert proxy.wait_ready().post(SYSTEM_ONE, decision()).status == 200


def test_readiness_follows_vllm_though_the_shim_says_all_is_well(start):
    vllm = start.vllm()
    shim = start.shim(vllm)
    proxy = start.proxy(shim)
    vllm.stop()
    assert proxy.post(SYSTEM_ONE, decision()).outcome in DOWN
    proxy.wait_not_ready(vllm.url)
    assert shim.get("/health").status == 200
    vllm.start()
    assert proxy.wait_ready().post(SYSTEM_ONE, decision()).status == 200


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


def test_a_shim_dying_in_mid_reply_is_a_502(start, vllm):
    shim = start.shim(vllm)
    proxy = start.proxy(shim)

    def half_a_reply(handler):
        handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"answers"')
        handler.close_connection = True

    shim.handler.do_POST = half_a_reply
    assert proxy.post(SYSTEM_ONE, decision()).outcome == (502, "upstream_unreachable")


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
def test_garbage_from_tokenize_lets_nothing_through(start, vllm, body, status):
    proxy = start.proxy(vllm)
    vllm.answer("/tokenize", body, status)
    assert proxy.post(CHAT, chat()).outcome == (502, "count_failed")
    proxy.wait_not_ready("/tokenize")
    assert not vllm.received(CHAT)
    vllm.instead.clear()
    assert proxy.wait_ready().post(CHAT, chat()).status == 200


def test_a_hung_vllm_times_out_and_is_not_ready(start, vllm):
    proxy = start.proxy(vllm, "--upstream-timeout", 1)
    vllm.instead["/tokenize"] = hang
    assert proxy.post(CHAT, chat()).outcome == (504, "upstream_timeout")
    vllm.instead["/health"] = hang
    proxy.wait_not_ready("/health was silent")
    assert not vllm.received(CHAT)


def test_a_count_is_retried_when_its_connection_closes(start, vllm):
    proxy = start.proxy(vllm)

    async def close_once(request):
        del vllm.instead["/tokenize"]
        request.transport.close()
        return web.Response()

    vllm.instead["/tokenize"] = close_once
    assert proxy.post(CHAT, chat()).status == 200
    answer_raw(vllm, b"", "/tokenize")
    assert proxy.post(CHAT, chat()).outcome == (502, "count_failed")
    assert len(vllm.received(CHAT)) == 1


def test_a_missing_tokenize_names_the_flag(start, vllm):
    vllm.answer("/tokenize", {"detail": "Not Found"}, 404)
    proxy = start.proxy(vllm, ready=False)
    proxy.wait_not_ready("--tokenizer")
    reply = proxy.post(COMPLETIONS, IDS)
    assert (reply.outcome, "--tokenizer" in reply.message) == ((503, "not_ready"), True)


def test_a_changed_model_length_applies_to_the_very_next_request(start):
    vllm = start.vllm(1000)
    proxy, request = start.proxy(vllm), completion(words(500))
    vllm.max_model_len = 400
    assert proxy.post(COMPLETIONS, request).status in (422, 503)
    assert not vllm.received(COMPLETIONS)
    vllm.max_model_len = 1000
    eventually(lambda: proxy.post(COMPLETIONS, request).status == 200)


def test_a_shim_that_comes_back_with_a_lower_limit_gets_no_cut_answer_through(start, vllm):
    shim = start.shim(vllm)
    proxy, request = start.proxy(shim), decision(words(200))
    assert proxy.post(SYSTEM_ONE, request).status == 200
    shim.stop()
    shim.config["prompt"]["max_state_tokens"] = 100
    shim.start()

    def refused():
        reply = proxy.post(SYSTEM_ONE, request)
        assert reply.status != 200
        return reply.json.get("cap")

    assert eventually(refused) == 100


def test_a_shim_whose_prompt_changes_unseen_is_not_ready_after_one_mismatch(start, vllm):
    shim = start.shim(vllm)
    proxy = start.proxy(shim)
    shim.shim.contract.system += " Think hard."
    assert proxy.post(SYSTEM_ONE, decision()).outcome == (502, "count_mismatch")
    assert proxy.wait_not_ready("--shim-config")


def test_a_vllm_that_comes_back_with_another_model_is_not_ready_for_the_shim(start):
    vllm = start.vllm()
    proxy = start.proxy(start.shim(vllm))
    vllm.model = "another"
    assert proxy.post(SYSTEM_ONE, decision()).outcome == (503, "not_ready")
    proxy.wait_not_ready("smol")
    vllm.model = "smol"
    assert proxy.wait_ready().post(SYSTEM_ONE, decision()).status == 200
