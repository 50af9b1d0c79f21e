"""Raw requests, and upstream replies under a test's control."""

import asyncio
import http.client
import json
import sys
import threading

from aiohttp import web

from tests.support.requests import COMPLETIONS, completion

# Token ids need no count, so these requests touch the upstream only once.
IDS = json.dumps(completion([1, 2])).encode()
IMPATIENT = [
    sys.executable,
    "-c",
    "from admission import cli; from admission.server import body, stalls;"
    "body.CLIENT_PATIENCE_SECONDS = stalls.READER_PATIENCE_SECONDS = 0.6; cli.main()",
]


def raw_post(path=COMPLETIONS, body=IDS, extra="", version="1.1"):
    head = f"POST {path} HTTP/{version}\r\nHost: p\r\nContent-Length: {len(body)}\r\n{extra}\r\n"
    return head.encode("latin-1") + body


def read_reply(sock):
    reply = http.client.HTTPResponse(sock)
    reply.begin()
    return reply


def answer_raw(vllm, raw, path=COMPLETIONS):
    """Have the upstream send these bytes, and close."""
    raw = raw.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)

    async def handler(request):
        request.transport.write(raw)
        await asyncio.sleep(0.1)
        request.transport.close()
        return web.Response()

    vllm.instead[path] = handler


class Generation:
    """An upstream reply that goes on only when told to, and notices being abandoned."""

    def __init__(self, vllm, *, stream=True):
        self.started, self.proceed, self.abandoned = (threading.Event() for _ in range(3))
        self.last = b"data: last\n\n"
        self._stream = stream
        vllm.instead[COMPLETIONS] = self._handle

    async def _handle(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            if self._stream:
                await response.prepare(request)
                await response.write(b"data: first\n\n")
            self.started.set()
            while not self.proceed.is_set():
                await asyncio.sleep(0.05)
        except asyncio.CancelledError:
            self.abandoned.set()
            raise
        await response.prepare(request)
        await response.write(self.last)
        return response
