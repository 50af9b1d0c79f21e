"""Servers that do no work, so that a measurement shows only the proxy's.

python -m bench.stubs instant|shim|relay PORT URL
"""

import asyncio
import json
import sys

import aiohttp
import uvloop
from aiohttp import web

from admission.testing.simulator import MODEL

_HOP = ("Host", "Content-Length", "Connection", "Transfer-Encoding")


async def serve(kind: str, port: int, behind: str) -> None:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    as_shim = {"shim": "", "model": MODEL, "max_state_tokens": 10**6, "backend": f"vllm {behind}"}
    health = json.dumps(as_shim if kind == "shim" else {}).encode()

    async def relay(request: web.BaseRequest) -> web.Response:
        headers = {name: value for name, value in request.headers.items() if name not in _HOP}
        body = await request.content.read()
        url = behind + request.path_qs
        async with session.request(request.method, url, data=body, headers=headers) as reply:
            kept = {name: value for name, value in reply.headers.items() if name not in _HOP}
            return web.Response(status=reply.status, headers=kept, body=await reply.read())

    async def answer_at_once(request: web.BaseRequest) -> web.Response:
        if request.path in ("/tokenize", "/v1/models"):
            return await relay(request)
        await request.content.read()
        return web.Response(body=health if request.method == "GET" else b'{"answers":{}}')

    runner = web.ServerRunner(
        web.Server(relay if kind == "relay" else answer_at_once, access_log=None)
    )
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
