"""What a reverse proxy owes both sides, tested on the real entry point."""

import asyncio
import gzip
import http.client
import socket
import sys
import time

import aiohttp
import pytest
from aiohttp import web

from admission.runtime.client import Client
from tests.support.proxy import eventually
from tests.support.requests import CHAT, COMPLETIONS, chat
from tests.support.wire import IDS, IMPATIENT, Generation, answer_raw, raw_post, read_reply


@pytest.fixture(scope="module")
def proxy(shared, shared_vllm):
    return shared.proxy(shared_vllm)


def test_a_stream_passes_chunk_by_chunk(proxy, vllm):
    generation = Generation(vllm)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        reply = read_reply(sock)
        assert reply.read1() == b"data: first\n\n"
        generation.proceed.set()
        assert reply.read() == b"data: last\n\n"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_the_generation(proxy, vllm, stream):
    generation = Generation(vllm, stream=stream)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        eventually(generation.started.is_set)
    eventually(generation.abandoned.is_set)
    eventually(lambda: proxy.metric("admission_requests_in_progress") == 0)
    assert proxy.events("request")[-1]["client_left"]


@pytest.mark.parametrize(
    "framing",
    [b"Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n", b"Content-Length: 99\r\n\r\npart"],
)
def test_a_cut_reply_stays_visibly_cut(proxy, vllm, framing):
    answer_raw(vllm, b"HTTP/1.1 200 OK\r\n" + framing)
    with pytest.raises(http.client.IncompleteRead) as cut:
        proxy.post(COMPLETIONS, IDS)
    assert cut.value.partial == b"part"


def test_an_http_1_0_client_sees_a_cut_as_a_reset(proxy, vllm):
    answer_raw(vllm, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n")
    with proxy.socket() as sock:
        sock.sendall(raw_post(version="1.0"))
        with pytest.raises(ConnectionResetError):
            read_reply(sock).read()


def test_an_http_1_0_client_sees_a_whole_stream_end(proxy, vllm):
    answer_raw(vllm, b"HTTP/1.1 200 OK\r\n\r\nuntil the close")
    with proxy.socket() as sock:
        sock.sendall(raw_post(version="1.0", extra="Connection: keep-alive\r\n"))
        assert read_reply(sock).read() == b"until the close"


def test_bytes_past_the_declared_length_reach_nobody(proxy, vllm):
    answer_raw(vllm, b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokEXTRA")
    assert b"EXTRA" not in proxy.post(COMPLETIONS, IDS).body
    assert proxy.post(CHAT, chat()).status == 200


@pytest.mark.parametrize("raw", [b"", b"this is not HTTP\r\n\r\n"])
def test_a_sent_generation_is_never_sent_again(proxy, vllm, raw):
    assert proxy.post(COMPLETIONS, IDS).status == 200  # leaves a connection to be reused
    answer_raw(vllm, raw)
    assert proxy.post(COMPLETIONS, IDS).outcome == (502, "upstream_unreachable")
    assert len(vllm.received(COMPLETIONS)) == 2


def test_the_request_arrives_with_nothing_added_and_only_hop_by_hop_headers_gone(proxy, vllm):
    target = f"{COMPLETIONS}?a=%2f+b&a=%7E&flag&c=%zz"
    kept = [
        ("Authorization", "Bearer theirs"),
        ("X-Twice", "2"),
        ("X-Twice", "1"),
        ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
        ("X-Large", "k" * 30000),
        *((f"X-{number}", "v") for number in range(150)),
    ]
    gone = "Connection: X-Hop, keep-alive\r\nX-Hop: 1\r\nKeep-Alive: 5\r\nTE: trailers\r\n"
    gone += "Proxy-Connection: close\r\nUpgrade: h2c\r\nProxy-Authorization: x\r\n"
    with proxy.socket() as sock:
        sock.sendall(raw_post(target, extra=gone + "".join(f"{n}: {v}\r\n" for n, v in kept)))
        assert read_reply(sock).status == 200
    (seen,) = vllm.received(COMPLETIONS)
    assert (seen.target, seen.body) == (target, IDS)
    framing = [("Host", f"127.0.0.1:{vllm.port}"), ("Content-Length", str(len(IDS)))]
    assert [header for header in seen.headers.items() if header not in framing] == kept


def test_an_offer_to_upgrade_is_declined_and_the_body_still_read(proxy, vllm):
    with proxy.socket() as sock:
        sock.sendall(raw_post(extra="Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"))
        assert read_reply(sock).status == 200
    assert vllm.received(COMPLETIONS)[0].body == IDS


@pytest.mark.parametrize(
    "value", ["café".encode().decode("latin-1"), "caf\xe9"], ids=["utf-8", "latin-1"]
)
def test_header_bytes_beyond_ascii_pass_both_ways(proxy, vllm, value):
    line = f"X-Name: {value}\r\n"
    answer_raw(vllm, f"HTTP/1.1 200 OK\r\n{line}Content-Length: 0\r\n\r\n".encode("latin-1"))
    with proxy.socket() as sock:
        sock.sendall(raw_post(extra=line))
        returned = read_reply(sock).headers["X-Name"]
    assert vllm.received(COMPLETIONS)[0].headers["X-Name"] == "café"
    assert returned.encode("latin-1").decode() == "café"


def test_the_reply_keeps_its_status_headers_and_compression(proxy, vllm):
    body = gzip.compress(b"{}")
    answer_raw(
        vllm,
        b"HTTP/1.1 418 Quite So\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nServer: uvicorn\r\n"
        b"Connection: close, X-Hop\r\nX-Hop: 1\r\nKeep-Alive: 5\r\nContent-Encoding: gzip\r\n"
        b"X-Large: %s\r\nContent-Length: %d\r\n\r\n%s" % (b"k" * 30000, len(body), body),
    )
    reply = proxy.post(COMPLETIONS, IDS)
    assert (reply.status, reply.body, reply.code) == (418, body, None)
    assert reply.headers.get_all("Set-Cookie") == ["a=1", "b=2"]
    assert (reply.headers["Server"], reply.headers["Content-Encoding"]) == ("uvicorn", "gzip")
    assert len(reply.headers["X-Large"]) == 30000
    assert not {"X-Hop", "Keep-Alive", "Connection"} & set(reply.headers)


def test_what_the_reply_lacks_gets_the_standards_defaults(proxy, vllm):
    answer_raw(vllm, b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    headers = proxy.post(COMPLETIONS, IDS).headers
    assert (headers["Server"], headers["Content-Type"]) == (
        "admission-proxy",
        "application/octet-stream",
    )


def test_cookies_do_not_cross_between_callers(start, vllm):
    # A cookie jar would ignore an IP address, and hide the fault.
    proxy = start.proxy(vllm, "--upstream", f"http://localhost:{vllm.port}")
    answer_raw(
        vllm,
        b"HTTP/1.1 200 OK\r\nSet-Cookie: a=1\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
    )
    for _ in range(2):
        proxy.post(COMPLETIONS, IDS)
    assert ["Cookie" in seen.headers for seen in vllm.received(COMPLETIONS)] == [False, False]


def test_a_redirect_is_not_followed_and_leads_back_through_the_proxy(proxy, vllm):
    async def redirect(request):
        return web.Response(status=307, headers={"Location": f"http://{request.host}{COMPLETIONS}"})

    vllm.instead[f"{COMPLETIONS}/"] = redirect
    reply = proxy.post(f"{COMPLETIONS}/", IDS)
    assert (reply.status, reply.headers["Location"]) == (307, COMPLETIONS)
    assert not vllm.received(COMPLETIONS)


def test_head_keeps_the_length_and_sends_no_body(proxy, vllm):
    reply = proxy.send("HEAD", "/v1/models")
    assert (reply.body, int(reply.headers["Content-Length"])) == (
        b"",
        len(vllm.get("/v1/models").body),
    )


def test_a_huge_event_passes(proxy, vllm):
    event = b"data: " + b"x" * 5_000_000 + b"\n\n"
    vllm.answer(COMPLETIONS, event)
    assert proxy.post(COMPLETIONS, IDS).body == event


def test_expect_100_continue_is_answered_once_and_not_forwarded(proxy, vllm):
    request = raw_post(extra="Expect: 100-continue\r\n")
    with proxy.socket() as sock:
        sock.sendall(request.removesuffix(IDS))
        assert sock.recv(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(IDS)
        assert sock.recv(15) == b"HTTP/1.1 200 OK"
    assert "Expect" not in vllm.received(COMPLETIONS)[0].headers


def test_a_connection_serves_on_after_a_refusal(proxy):
    with proxy.socket() as sock:
        for body, status in (b"{", 400), (IDS, 200):
            sock.sendall(raw_post(body=body))
            reply = read_reply(sock)
            assert (reply.status, bool(reply.read())) == (status, True)


def test_the_timeout_is_on_silence_and_not_on_the_whole_reply(start, vllm):
    async def slow(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(30):
            await response.write(b".")
            await asyncio.sleep(0.1)
        return response

    proxy = start.proxy(vllm, "--upstream-timeout", 2)
    vllm.instead[COMPLETIONS] = slow
    assert proxy.post(COMPLETIONS, IDS).body == b"." * 30
    Generation(vllm, stream=False)
    assert proxy.post(COMPLETIONS, IDS).outcome == (504, "upstream_timeout")
    Generation(vllm)
    with pytest.raises(http.client.IncompleteRead):
        proxy.post(COMPLETIONS, IDS)


def test_a_connection_idle_for_nearly_as_long_as_vllm_allows_is_not_reused(vllm):
    transports = []

    async def remember(request):
        transports.append(request.transport)
        return web.Response()

    async def run():
        client = Client()
        client.configure(60, None)
        async with client.session:
            for pause in 0, 4, 0:
                await client.call(vllm.url, "/idle")
                await asyncio.sleep(pause)

    vllm.instead["/idle"] = remember
    asyncio.run(run())
    assert transports[0] is transports[1] is not transports[2]


def test_a_client_that_stalls_in_its_body_gets_a_408(start, vllm):
    with start.proxy(vllm, command=IMPATIENT).socket() as sock:
        sock.sendall(raw_post()[:-5])
        reply = read_reply(sock)
        assert (reply.status, reply.headers["X-Admission-Code"]) == (408, "request_timeout")


def test_a_client_that_stops_reading_is_dropped(start, vllm):
    proxy = start.proxy(vllm, command=IMPATIENT)
    vllm.answer(COMPLETIONS, b"x" * 50_000_000)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        assert eventually(lambda: proxy.events("request"))[0]["client_left"]


def test_a_client_that_reads_slowly_but_steadily_is_not_dropped(start, vllm):
    proxy = start.proxy(vllm, command=IMPATIENT)
    vllm.answer(COMPLETIONS, b"x" * 20_000_000)
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.connect(("127.0.0.1", proxy.port))
        sock.sendall(raw_post())
        reply, taken = read_reply(sock), 0
        for _ in range(100):  # several times the patience, and too little for any write to return
            taken += len(reply.read1(4096))
            time.sleep(0.02)
        assert taken + len(reply.read()) == 20_000_000


def test_a_thousand_streams_run_at_once_and_counting_still_works(start, vllm):
    limited = ["sh", "-c", 'ulimit -Sn 1024; exec "$0" -m admission "$@"', sys.executable]
    proxy, generation = start.proxy(vllm, command=limited), Generation(vllm)

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            replies = await asyncio.gather(
                *(session.post(proxy.url + COMPLETIONS, data=IDS) for _ in range(1000))
            )
            assert proxy.metric("admission_requests_in_progress") == 1000
            assert proxy.post(CHAT, chat()).status == 200
            generation.proceed.set()
            return await asyncio.gather(*(reply.read() for reply in replies))

    assert asyncio.run(run()) == [b"data: first\n\ndata: last\n\n"] * 1000
