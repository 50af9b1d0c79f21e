"""Limit a request's head as a whole, and all unfinished heads together.

aiohttp limits only each field and their number, which lets one head take 16 MB.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

MAX_HEAD_BYTES = 256 * 1024
_BUDGET_BYTES = 16 * 1024 * 1024
_END = b"\r\n\r\n"

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def _raw_reply(status: str, text: str) -> bytes:
    head = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(text)}\r\n\r\n"
    return (head + text).encode()


_TOO_LARGE = _raw_reply(
    "431 Request Header Fields Too Large", "The request's head is over 256 KiB.\n"
)
_TOO_MANY = _raw_reply(
    "503 Service Unavailable", "Too many requests are still sending their headers.\n"
)


class Server(web.Server):
    """aiohttp's server, with connections that measure each head as it arrives."""

    def __init__(self, handler: Handler, **options: Any) -> None:
        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            assert isinstance(request.protocol, _Connection)
            request.protocol.body = request.content
            return await handler(request)

        super().__init__(handle, handler_cancellation=True)  # a client that leaves stops its answer
        self._options = options
        self.unfinished_bytes = 0

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._options)


class _Connection(web.RequestHandler):
    def __init__(self, server: Server, options: dict[str, Any]) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self._all_heads = server
        self._is_in_head = True
        self._head_bytes = 0
        # The end of the head so far, since the blank line that ends it may come in two pieces.
        self._last_bytes = b""
        # The body of the request whose head came last, once its handler has begun.
        self.body: Any = None

    def data_received(self, data: bytes) -> None:
        if self.body is not None and self.body.is_eof():
            self._is_in_head = True  # what follows a whole body is the next request
            self.body = None
        refusal = self._measure(data) if self._is_in_head else None
        if refusal and self.transport:
            self.transport.write(refusal)
            self.force_close()
        else:
            super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._hold(0)
        super().connection_lost(exc)

    def _measure(self, data: bytes) -> bytes | None:
        """Add a piece to the head. It gives the reply that refuses the request, if one is due."""
        if self._head_bytes == 0:
            data = data.lstrip(b"\r\n")  # blank lines before a request end no head
        earlier_bytes = self._head_bytes - len(self._last_bytes)
        recent = self._last_bytes + data
        end = recent.find(_END)
        size = earlier_bytes + len(recent)
        if end >= 0:
            size = earlier_bytes + end
            self._is_in_head = False
            self._last_bytes = b""
            self._hold(0)
        else:
            self._last_bytes = recent[-3:]
            self._hold(size)
        if size > MAX_HEAD_BYTES:
            return _TOO_LARGE
        if self._is_in_head and self._all_heads.unfinished_bytes > _BUDGET_BYTES:
            return _TOO_MANY
        return None

    def _hold(self, size: int) -> None:
        self._all_heads.unfinished_bytes += size - self._head_bytes
        self._head_bytes = size
