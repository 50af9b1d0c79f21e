"""Legal requests, at the default settings, that would each swamp a simpler proxy."""

import asyncio
import collections
import http.client
import io
import json
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import aiohttp
import uvloop

from admission.server.stalls import READER_PATIENCE_SECONDS
from admission.testing.simulator import MODEL
from bench.latency import chat, post
from bench.pages import Row
from bench.processes import Server, proxy, python
from bench.text import Writer

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_IDS = b'{"prompt":[1]}'


def measure(vllm: Server, instant: Server, writer: Writer) -> Iterator[Row]:
    with ThreadPoolExecutor(1) as pool:
        slow_reader = pool.submit(_slow_reader, instant)  # it takes minutes, and next to no work
        with python("-m", "bench.stubs", "slow", "{port}", vllm.url) as slow:
            yield from _memory(slow)
        yield _stall(instant, "2.8 million token ids", 2_800_000, 16)
        yield _stall(instant, "1 MB of token ids", 140_000, 200)
        yield _unfinished_heads(instant)
        yield _abandoned(instant, writer)
        yield _unread_log(instant)
        yield slow_reader.result()


def _memory(slow: Server) -> Iterator[Row]:
    def with_emoji(size: int) -> bytes:
        turn = {"role": "user", "content": "🙂" + " word" * (size // 5)}
        return json.dumps({"messages": [turn]}, ensure_ascii=False).encode()

    tiny_parts = json.dumps({"messages": [{"role": "user", "content": [[]] * 1_400_000}]}).encode()
    padded = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "user": "u" * 10**6})
    mixes = {
        "500 chats of 0.9 MB, each with one emoji": [with_emoji(900_000)] * 500,
        "8 chats of 60 MB with an emoji, and 40 chats that each hold 1.4 million empty lists": [
            *[with_emoji(60_000_000)] * 8,
            *[tiny_parts] * 40,
        ],
        # At this size, parsing takes all the memory that is set aside for it and is charged none.
        "With `--tokenizer`, 450 chats of 1 MB, and one each of 38 and 66 MB with an emoji": [
            *[padded.encode()] * 450,
            *map(with_emoji, (38_000_000, 66_000_000)),
        ],
    }
    for name, bodies in mixes.items():
        with proxy(slow.url, *(("--tokenizer", MODEL) if "--tokenizer" in name else ())) as server:
            statuses = uvloop.run(_send_together(server, _CHAT, bodies))
            peak = server.peak_megabytes()
        yield [
            f"{name}, while the server is slow",
            f"{peak:,.0f} MB at the peak; {statuses[503]} got 503",
        ]


def _stall(instant: Server, name: str, ids: int, bodies: int) -> Row:
    body = json.dumps({"prompt": [12345] * ids}).encode()
    with proxy(instant.url) as server:
        wait = statistics.median(_longest_wait(server, [body] * bodies) for _ in range(3))
    return [f"{bodies} bodies of {name} at once", f"`/healthz` waits up to {wait:.2f} s"]


def _unfinished_heads(instant: Server) -> Row:
    fields = b"".join(b"X-%d: %s\r\n" % (number, b"k" * 65000) for number in range(250))
    with proxy(instant.url) as server, ExitStack() as stack:
        for _ in range(30):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            with suppress(ConnectionError):
                sock.sendall(b"POST / HTTP/1.1\r\n" + fields)
        peak = server.peak_megabytes()
    return [
        "30 requests that each send 16 MB of headers",
        f"{peak:.0f} MB at the peak",
    ]


def _longest_wait(server: Server, bodies: list[bytes]) -> float:
    waits = []
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(uvloop.run, _send_together(server, _COMPLETIONS, bodies))
        while not sending.done():
            started = time.perf_counter()
            server.get("/healthz")
            waits.append(time.perf_counter() - started)
            time.sleep(0.005)
    return max(waits)


def _abandoned(instant: Server, writer: Writer) -> Row:
    slow_count = json.dumps({"input": [writer.words(4000) for _ in range(400)]}).encode()
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: p\r\nContent-Length: {len(slow_count)}\r\n\r\n"
    with proxy(instant.url, "--tokenizer", MODEL) as server:
        with ExitStack() as stack:
            for _ in range(40):
                sock = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                sock.sendall(head.encode() + slow_count)
            slowest = max(post(server, _CHAT, chat(writer.words(3000))) for _ in range(10))
            waiting = server.metric("admission_requests_in_progress")
        before = server.processor_seconds()
        time.sleep(3)
        spent = server.processor_seconds() - before
    return [
        "40 requests of 10 MB that are slow to count, and whose clients then leave",
        f"A 20 kB chat beside {waiting:.0f} of them takes up to {slowest * 1000:.0f} ms; "
        f"their work stops within {spent:.2f} s",
    ]


def _unread_log(instant: Server) -> Row:
    requests = 12_000
    server = proxy(instant.url)
    server.log = subprocess.PIPE
    with server:
        slowest = max(post(server, _COMPLETIONS, _IDS) for _ in range(requests))
        dropped = server.metric("admission_log_lines_dropped_total")
    return [
        f"{requests:,} requests while nothing reads the log",
        f"the slowest took {slowest * 1000:.0f} ms; {dropped:,.0f} lines were dropped",
    ]


def _slow_reader(instant: Server) -> Row:
    size, seconds = 20_000_000, 1.5 * READER_PATIENCE_SECONDS
    with proxy(instant.url) as server, ExitStack() as stack:
        steady, idle = (_ask_for(server, size, stack) for _ in range(2))
        taken, deadline = 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            taken += len(steady.read(100))
            time.sleep(0.1)
        whole, cut = taken + _rest(steady) == size, _rest(idle) < size
    return [
        f"One client reads 1 kB a second for {seconds:.0f} s, and another reads nothing",
        f"The first is {'served' if whole else 'reset'}; the second {'reset' if cut else 'served'}",
    ]


def _ask_for(server: Server, size: int, stack: ExitStack) -> http.client.HTTPResponse:
    connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port)))
    connection.sock = socket.create_connection(("127.0.0.1", server.port))
    connection.request("POST", f"{_COMPLETIONS}?bytes={size}", _IDS)
    return connection.getresponse()


def _rest(reply: http.client.HTTPResponse) -> int:
    try:
        return len(reply.read())
    except (OSError, http.client.IncompleteRead):
        return 0


async def _send_together(
    server: Server, path: str, bodies: list[bytes]
) -> collections.Counter[int]:
    async def send(body: bytes) -> int:
        try:
            async with session.post(server.url + path, data=io.BytesIO(body)) as reply:
                return reply.status
        except aiohttp.ClientError:
            return 503  # it was turned away while it was still sending

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return collections.Counter(await asyncio.gather(*map(send, bodies)))
