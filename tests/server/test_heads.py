"""A request's head, and replies that never end."""

import asyncio
import gzip
import http.client
import re
import socket
import struct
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


async def breaks_a_chunk(request):
    request.transport.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n")
    await asyncio.sleep(0.1)
    request.transport.write(b"no chunk\r\n")
    await asyncio.sleep(100)


def test_a_broken_chunk_ends_the_stream_at_once(front, vllm):
    vllm.instead[COMPLETIONS] = breaks_a_chunk
    with pytest.raises(http.client.IncompleteRead):
        front.post(COMPLETIONS, IDS, {"X-Request-Id": "broken"})
    (line,) = eventually(lambda: [one for one in front.events("request") if one["id"] == "broken"])
    assert (line["code"], "client_left" in line) == ("upstream_unreachable", False)


async def test_a_broken_chunk_in_the_reply_to_a_count_fails_it_at_once(serve, vllm):
    proxy = await serve(vllm, "--upstream-timeout", 20)
    vllm.instead["/tokenize"] = breaks_a_chunk
    assert (await proxy.post(CHAT, chat())).outcome == (502, "count_failed")


def test_a_reply_with_no_length_that_is_reset_does_not_look_complete(front, vllm):
    async def resetting(request):
        request.transport.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nThe first half")
        await asyncio.sleep(0.1)
        sock = request.transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        request.transport.abort()
        return web.Response()

    vllm.instead[COMPLETIONS] = resetting
    with pytest.raises(http.client.IncompleteRead):
        front.post(COMPLETIONS, IDS)


def test_a_large_body_on_the_heels_of_a_small_request_is_no_head(front):
    with front.socket() as sock:
        sock.sendall(
            raw_post() + raw_post(body=IDS + b" " * 900_000, extra="Connection: close\r\n")
        )
        replies = sock.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"200"]


def test_a_request_that_is_no_valid_http_is_in_the_metrics(front):
    def count():
        labels = {"route": "other", "verdict": "refused", "code": "invalid_request"}
        return front.metric("admission_requests_total", **labels) or 0

    before = count()
    with front.socket() as sock:
        sock.sendall(raw_post(extra="Content-Type: a/b\r\nContent-Type: c/d\r\n"))
        assert read_reply(sock).status == 400
    assert count() == before + 1


@pytest.mark.parametrize("is_compressed", [True, False])
async def test_a_digest_goes_on_only_with_the_bytes_that_it_is_of(proxy, vllm, is_compressed):
    body, headers = IDS, {"Content-Digest": "sha-256=:abc=:"}
    if is_compressed:
        body, headers = gzip.compress(IDS), headers | {"Content-Encoding": "gzip"}
    assert (await proxy.post(COMPLETIONS, body, headers)).status == 200
    (seen,) = vllm.received(COMPLETIONS)
    assert ("Content-Digest" in seen.headers) is not is_compressed
