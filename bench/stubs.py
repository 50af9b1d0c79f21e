"""Servers that do no work, so that a measurement shows only the proxy's.

python -m bench.stubs instant|slow|seeing|shim|relay PORT URL
"""

import asyncio
import json
import sys

import aiohttp
import uvloop
from aiohttp import web

from admission.testing.simulator import MODEL

_HOP = ("Host", "Content-Length", "Connection", "Transfer-Encoding")
_COUNTING = (
    "/tokenize",
    "/detokenize",
    "/v1/models",
    "/version",
    "/v1/messages/count_tokens",
    "/v1/messages/render",
)
_DELTA = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}
_FRAME = {
    "id": "chatcmpl-8f0e",
    "object": "chat.completion.chunk",
    "model": MODEL,
    "choices": [_DELTA],
}
CHUNK = f"data: {json.dumps(_FRAME)}\n\n".encode()
CHUNKS = 1000
# Longer than the proxy's own probes, which a slow server must still answer.
_LONG_BYTES = 10_000
SLOW_SECONDS = 10
# The kind `seeing` counts a larger body at once, since the real model behind it takes no image.
_IMAGE_BYTES = 1_000_000


class Stub:
    def __init__(self, kind: str, behind: str) -> None:
        self._kind = kind
        self._behind = behind
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        as_shim = {
            "shim": "",
            "model": MODEL,
            "max_state_tokens": 10**6,
            "backend": f"vllm {behind}",
        }
        self._health = json.dumps(as_shim if kind == "shim" else {}).encode()

    async def relay(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = {name: value for name, value in request.headers.items() if name not in _HOP}
        body = await request.content.read()
        url = self._behind + request.path_qs
        async with self._session.request(request.method, url, data=body, headers=headers) as reply:
            kept = {name: value for name, value in reply.headers.items() if name not in _HOP}
            if "Content-Length" in reply.headers:
                return web.Response(status=reply.status, headers=kept, body=await reply.read())
            response = web.StreamResponse(status=reply.status, headers=kept)
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
            return response

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        slow = self._kind == "slow" and (request.content_length or 0) > _LONG_BYTES
        has_an_image = (request.content_length or 0) > _IMAGE_BYTES and self._kind == "seeing"
        if request.path in _COUNTING and not (slow or has_an_image):
            return await self.relay(request)
        await request.content.read()
        if request.path in _COUNTING and has_an_image:
            return web.json_response({"count": 1, "tokens": [1]})
        if slow:
            await asyncio.sleep(SLOW_SECONDS)
            return web.json_response({"count": 1, "tokens": [1]})
        if "stream" in request.query:
            return await self._stream(request)
        if "bytes" in request.query:
            return web.Response(body=bytes(int(request.query["bytes"])))
        return web.Response(body=self._health if request.method == "GET" else b'{"answers":{}}')

    async def _stream(self, request: web.BaseRequest) -> web.StreamResponse:
        """Paced as a model paces them, so that each chunk is read and written alone."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(CHUNKS):
            await response.write(CHUNK)
            await asyncio.sleep(float(request.query["stream"] or 0.002))
        await response.write(b"data: [DONE]\n\n")
        return response


async def serve(kind: str, port: int, behind: str) -> None:
    stub = Stub(kind, behind)
    handler = stub.relay if kind == "relay" else stub.answer
    runner = web.ServerRunner(web.Server(handler, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
