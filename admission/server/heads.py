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
_REFUSAL = b"HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"
_TOO_LARGE = b"431 Request Header Fields Too Large", b"The request's head is over 256 KiB.\n"
_TOO_MANY = b"503 Service Unavailable", b"Too many requests are still sending their headers.\n"

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Server(web.Server):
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
        self._heads = server
        self._is_in_head, self._head_bytes, self._last = True, 0, b""
        # Of the request whose head came last, once its handler has begun.
        self.body: Any = None

    def data_received(self, data: bytes) -> None:
        if self.body is not None and self.body.is_eof():
            self._is_in_head, self.body = True, None
        if self._is_in_head and (refusal := self._measure(data)) and self.transport:
            status, why = refusal
            self.transport.write(_REFUSAL % (status, len(why), why))
            self.force_close()
        else:
            super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._hold(0)
        super().connection_lost(exc)

    def _measure(self, data: bytes) -> tuple[bytes, bytes] | None:
        # Blank lines before a request end no head.
        seen = self._last + data if self._head_bytes else data.lstrip(b"\r\n")
        end = seen.find(_END)
        size = self._head_bytes + (len(seen) if end < 0 else end) - len(self._last)
        self._is_in_head, self._last = end < 0, seen[-3:] if end < 0 else b""
        self._hold(size if end < 0 else 0)
        if size > MAX_HEAD_BYTES:
            return _TOO_LARGE
        return _TOO_MANY if end < 0 and self._heads.unfinished_bytes > _BUDGET_BYTES else None

    def _hold(self, size: int) -> None:
        self._heads.unfinished_bytes += size - self._head_bytes
        self._head_bytes = size
