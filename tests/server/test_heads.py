"""A request's head, and replies that never end."""

import asyncio
import gzip
import http.client
from contextlib import ExitStack

import pytest
from aiohttp import web

from tests.support.proxy import eventually
from tests.support.requests import CHAT, COMPLETIONS, chat
from tests.support.wire import IDS, raw_post, read_reply

FIELD = "X-Large: " + "k" * 60_000 + "\r\n"


@pytest.fixture(scope="module")
def front(shared, shared_vllm):
    return shared.proxy(shared_vllm)


@pytest.mark.parametrize("before", [b"", b"\r\n\r\n", raw_post()], ids=range(3))
def test_a_head_has_a_limit_as_a_whole(front, before):
    with front.socket() as sock:
        sock.sendall(before)
        assert not before.strip() or read_reply(sock).read()
        sock.sendall(raw_post(extra=FIELD * 5)[:263_000])
        assert read_reply(sock).status == 431


def test_a_large_body_is_no_head_and_a_connection_may_carry_many(front):
    with front.socket() as sock:
        for _ in range(3):
            sock.sendall(raw_post(body=IDS + b" " * 2_000_000, extra=FIELD * 4))
            reply = read_reply(sock)
            assert (reply.status, bool(reply.read())) == (200, True)


def test_unfinished_heads_share_a_budget(front):
    with ExitStack() as stack:
        socks = [stack.enter_context(front.socket()) for _ in range(80)]
        for sock in socks:
            sock.sendall(raw_post(extra=FIELD * 4)[:230_000])
        assert read_reply(socks[-1]).status == 503
        assert front.post(COMPLETIONS, IDS).status == 200


async def endless(request):
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    while True:
        await response.write(b" " * (1 << 20))


@pytest.mark.parametrize(("path", "code"), [("/tokenize", "count_failed"), (CHAT, "overloaded")])
async def test_a_reply_that_is_read_whole_has_a_bound(serve, vllm, path, code):
    proxy = await serve(vllm, "--max-buffered-bytes", "8MiB")
    vllm.instead[path] = endless
    assert (await proxy.post(CHAT, chat(truncate_prompt_tokens=100))).code == code


async def test_an_endless_health_page_is_not_ready(serve, vllm):
    vllm.instead["/health"] = endless
    assert await (await serve(vllm, ready=False)).wait_not_ready("bytes in one reply")


async def test_empty_gzip_members_are_charged(serve, vllm):
    proxy, padding = await serve(vllm, "--max-buffered-bytes", 500_000), gzip.compress(b"")
    sent = [gzip.compress(IDS) + padding * members for members in (20_000, 30_000)]
    replies = [await proxy.post(COMPLETIONS, one, {"Content-Encoding": "gzip"}) for one in sent]
    assert [reply.code for reply in replies] == [None, "overloaded"]


def test_a_broken_chunk_ends_the_stream_at_once(front, vllm):
    async def breaking(request):
        request.transport.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n")
        await asyncio.sleep(0.1)
        request.transport.write(b"no chunk\r\n")
        await asyncio.sleep(100)

    vllm.instead[COMPLETIONS] = breaking
    with pytest.raises(http.client.IncompleteRead):
        front.post(COMPLETIONS, IDS, {"X-Request-Id": "broken"})
    (line,) = eventually(lambda: [one for one in front.events("request") if one["id"] == "broken"])
    assert (line["code"], "client_left" in line) == ("upstream_unreachable", False)
