"""Large requests beside many open streams, as a busy node gets them."""

import asyncio
import base64
import json
import os
import signal
import statistics
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager

import aiohttp
import psutil
import uvloop

from admission.testing.simulator import MODEL
from bench.latency import chat, post
from bench.pages import Row, compared
from bench.processes import Server, proxy, python

_CHAT = "/v1/chat/completions"
_HELD_STREAMS, _HELD_BYTES = 500, 8_000_000
_BUSY_STREAMS, _BUSY_BYTES = 256, 4_000_000
# Ten chunks a second in each stream, which a fifth of a core can just carry.
_CHUNK_SECONDS = 0.1
_ARRIVING_AT_ONCE = 4
_ROUNDS = 9
# As a container's limit on the processor works: so much of each period.
_PERIOD_SECONDS, _SHARE = 0.1, 0.2


def with_an_image(size: int) -> bytes:
    url = "data:image/png;base64," + base64.b64encode(os.urandom(size * 3 // 4)).decode()
    parts = [
        {"type": "text", "text": "What is this?"},
        {"type": "image_url", "image_url": {"url": url}},
    ]
    return json.dumps({"model": MODEL, "messages": [{"role": "user", "content": parts}]}).encode()


def held_streams(seeing: Server) -> Row:
    async def hold(server: Server) -> None:
        async with _open_streams(server, _HELD_STREAMS, with_an_image(_HELD_BYTES), 5):
            pass

    with proxy(seeing.url) as server:
        uvloop.run(hold(server))
        peak = server.peak_megabytes()
    return [
        f"{_HELD_STREAMS} open streams that each brought 8 MB",
        f"all served; {peak:.0f} MB at the peak",
    ]


def short_of_processor(seeing: Server) -> Row:
    body = with_an_image(_BUSY_BYTES)

    async def time_beside_streams(server: Server) -> float:
        async with _open_streams(server, _BUSY_STREAMS, chat("Hi"), _CHUNK_SECONDS):
            with _throttled(server):
                times = [await asyncio.to_thread(post, server, _CHAT, body) for _ in range(_ROUNDS)]
        return statistics.median(times)

    seconds = []
    for server in proxy(seeing.url), python("-m", "bench.stubs", "relay", "{port}", seeing.url):
        with server:
            seconds.append(uvloop.run(time_beside_streams(server)))
    work = f"A 4 MB request beside {_BUSY_STREAMS} streams, on a fifth of a core"
    return compared(work, seconds[0], "bare aiohttp relay", seconds[1], "s")


@asynccontextmanager
async def _open_streams(
    server: Server, count: int, body: bytes, chunk_seconds: float
) -> AsyncIterator[None]:
    """Keep reading so many streams until the block ends. It raises unless all are served."""
    arriving = asyncio.Semaphore(_ARRIVING_AT_ONCE)

    async def open_one() -> aiohttp.ClientResponse:
        async with arriving:
            url = f"{server.url}{_CHAT}?stream={chunk_seconds}"
            reply = await session.post(url, data=aiohttp.BytesPayload(body), raise_for_status=True)
        return stack.enter_context(closing(reply))

    async with AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(limit=0)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        replies = await asyncio.gather(*(open_one() for _ in range(count)))
        readers = [asyncio.create_task(reply.read()) for reply in replies]
        yield
        if any(reader.done() for reader in readers):
            raise RuntimeError("a stream ended early")
        for reader in readers:
            reader.cancel()


@contextmanager
def _throttled(server: Server) -> Iterator[None]:
    def stop_and_go() -> None:
        while not ended.wait(_PERIOD_SECONDS * _SHARE):
            server.process.send_signal(signal.SIGSTOP)
            ended.wait(_PERIOD_SECONDS * (1 - _SHARE))
            server.process.send_signal(signal.SIGCONT)

    one_core = sorted(os.sched_getaffinity(0))[-1:]
    for thread in psutil.Process(server.process.pid).threads():
        os.sched_setaffinity(thread.id, one_core)
    ended = threading.Event()
    throttle = threading.Thread(target=stop_and_go)
    throttle.start()
    try:
        yield
    finally:
        ended.set()
        throttle.join()
