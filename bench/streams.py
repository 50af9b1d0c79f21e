"""The processor time for each streamed chunk: the proxy, and a bare aiohttp relay."""

import asyncio
import statistics

import aiohttp
import uvloop

from bench.processes import Server, proxy, python
from bench.stubs import CHUNK, CHUNKS

_ROUNDS = 9
_STREAMS = 16


def measure(instant: Server) -> dict[str, float]:
    """Median microseconds."""
    with (
        python("-m", "bench.stubs", "relay", "{port}", instant.url) as relay,
        proxy(instant.url) as ours,
    ):
        costs: dict[str, list[float]] = {"relay": [], "proxy": []}
        for _ in range(_ROUNDS):
            for name, server in ("relay", relay), ("proxy", ours):
                before = server.processor_seconds()
                uvloop.run(_read_streams(server))
                costs[name].append(
                    (server.processor_seconds() - before) / (_STREAMS * CHUNKS) * 1e6
                )
    return {name: statistics.median(found) for name, found in costs.items()}


async def _read_streams(server: Server) -> None:
    async def read_one() -> None:
        async with session.post(
            f"{server.url}/v1/completions?stream", json={"prompt": [1]}
        ) as reply:
            if (await reply.read()).count(CHUNK) != CHUNKS:
                raise RuntimeError(f"a stream answered {reply.status}, or lost a chunk")

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(read_one() for _ in range(_STREAMS)))
