"""Limit a request's head as a whole, and all unfinished heads together.

aiohttp limits only each field and their number, which lets one head take 16 MB.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from aiohttp import web

MAX_HEAD_BYTES = 256 * 1024
_BUDGET_BYTES = 16 * 1024 * 1024
_END = b"\r\n\r\n"
_BLANK_LINES = re.compile(rb"[\r\n]+")
_BODY_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:", re.IGNORECASE)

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

    def __init__(self, handler: Handler, on_malformed: Callable[[], None], **options: Any) -> None:
        """`on_malformed` is called for each request that is turned away before the handler."""

        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            assert isinstance(request.protocol, _Connection)
            if "Transfer-Encoding" in request.headers:
                request.protocol.chunked_body = request.content
            return await handler(request)

        super().__init__(handle, handler_cancellation=True)  # a client that leaves stops its answer
        self._options = options
        self.on_malformed = on_malformed
        self.unfinished_bytes = 0

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._options)


class _Connection(web.RequestHandler):
    """It follows where each head begins, since a client may send one request on another's heels."""

    def __init__(self, server: Server, options: dict[str, Any]) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self._all_heads = server
        self._head = bytearray()
        self._body_bytes_to_come = 0
        # Only aiohttp knows where a chunked body ends. The body is set once its handler has begun.
        self._is_in_chunks = False
        self.chunked_body: Any = None

    def data_received(self, data: bytes) -> None:
        if self.chunked_body is not None and self.chunked_body.is_eof():
            self._is_in_chunks = False
            self.chunked_body = None
        refusal = self._measure(data)
        if refusal and self.transport:
            self._all_heads.on_malformed()
            self.transport.write(refusal)
            self.force_close()
        else:
            super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._drop_head()
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status == HTTPStatus.BAD_REQUEST:
            self._all_heads.on_malformed()
        return super().handle_error(request, status, exc, message)

    def _measure(self, data: bytes) -> bytes | None:
        """Follow a piece through heads and bodies. It gives the refusal, if one is due."""
        at = 0
        while not self._is_in_chunks:
            of_a_body = min(self._body_bytes_to_come, len(data) - at)
            self._body_bytes_to_come -= of_a_body
            at += of_a_body
            if at == len(data):
                break
            at = self._add_to_head(data, at)
            if len(self._head) > MAX_HEAD_BYTES:
                return _TOO_LARGE
            if self._head.endswith(_END):
                self._begin_body()
            elif self._head and self._all_heads.unfinished_bytes > _BUDGET_BYTES:
                return _TOO_MANY
        return None

    def _add_to_head(self, data: bytes, start: int) -> int:
        """Take bytes up to the end of the head, and give the position after them."""
        if not self._head and (blank_lines := _BLANK_LINES.match(data, start)):
            return blank_lines.end()  # before a request, they end no head
        # The blank line that ends a head may come in two pieces.
        earlier = self._head[-3:]
        in_the_seam = (earlier + data[start : start + 3]).find(_END)
        if in_the_seam >= 0:
            end = start - len(earlier) + in_the_seam + len(_END)
        elif (found := data.find(_END, start)) >= 0:
            end = found + len(_END)
        else:
            end = len(data)
        self._head += data[start:end]
        self._all_heads.unfinished_bytes += end - start
        return end

    def _begin_body(self) -> None:
        self._is_in_chunks = _CHUNKED.search(self._head) is not None
        length = _BODY_LENGTH.search(self._head)
        self._body_bytes_to_come = int(length[1]) if length else 0
        self._drop_head()

    def _drop_head(self) -> None:
        self._all_heads.unfinished_bytes -= len(self._head)
        self._head.clear()
