"""Send a request on exactly once, and pass its reply back as it comes."""

import asyncio
import socket
import struct
from collections.abc import Callable

import aiohttp
from aiohttp import HttpVersion11, web
from multidict import CIMultiDict
from yarl import URL

from admission.client import Client, connection_failure
from admission.errors import Refusal
from admission.server import body
from admission.server.auth import KEY_HEADERS
from admission.server.exchange import SERVER_NAME, Exchange
from admission.server.headers import end_to_end, writable

# The body goes on whole and decompressed, and to another host.
_RESTATED = ("host", "content-length", "content-encoding", "expect")
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)


class Relay:
    def __init__(self, client: Client, *, swaps_key: bool) -> None:
        self._client = client
        self._swaps_key = swaps_key

    async def send(
        self,
        exchange: Exchange,
        origin: str,
        payload: bytes,
        *,
        target: str | None = None,
        decompress: bool = False,
    ) -> aiohttp.ClientResponse:
        """Use the reply in `async with`: leaving early closes it, which stops the generation."""
        request = exchange.request
        headers = end_to_end(request.headers, _RESTATED)
        if self._swaps_key:
            for name in KEY_HEADERS:
                headers.popall(name, None)
            headers.update(self._client.credentials)
        try:
            async with asyncio.timeout(self._client.timeout):
                return await self._client.session.request(
                    request.method,
                    URL(origin + (target or request.rel_url.raw_path_qs), encoded=True),
                    headers=headers,
                    data=payload or None,
                    allow_redirects=False,
                    auto_decompress=decompress,
                )
        except _FAILURES as error:
            raise connection_failure(origin, error, self._client.timeout) from None

    async def read(self, reply: aiohttp.ClientResponse) -> bytes:
        pieces = []
        while piece := await self._next_piece(reply):
            pieces.append(piece)
        return b"".join(pieces)

    def respond(
        self, exchange: Exchange, reply: aiohttp.ClientResponse, payload: bytes
    ) -> web.Response:
        """Answer with a reply that was read whole and decompressed, and perhaps added to."""
        headers = _reply_headers(exchange, reply, ("content-length", "content-encoding"))
        return web.Response(
            status=reply.status, reason=_reason(reply), headers=headers, body=payload
        )

    async def stream(
        self, exchange: Exchange, reply: aiohttp.ClientResponse, watch: Callable[[bytes], None]
    ) -> web.StreamResponse:
        """Pass the reply on piece by piece, showing each to `watch` once it is on its way."""
        headers = _reply_headers(exchange, reply)
        if reply.content.is_eof():
            whole = await self.read(reply)
            watch(whole)
            return web.Response(
                status=reply.status, reason=_reason(reply), headers=headers, body=whole
            )
        response = web.StreamResponse(status=reply.status, reason=_reason(reply), headers=headers)
        exchange.status = reply.status
        old_client = exchange.request.version < HttpVersion11
        if old_client:
            response.force_close()  # it has no chunks, so the close marks the end
        try:
            await response.prepare(exchange.request)
            while piece := await self._next_piece(reply):
                async with asyncio.timeout(body.CLIENT_PATIENCE_SECONDS):
                    await response.write(piece)
                watch(piece)
        except Refusal as failure:
            exchange.refusal = failure.detached()
            _cut(exchange.request, reset=old_client)
        except (ConnectionError, TimeoutError):
            exchange.client_left = True
            _cut(exchange.request, reset=True)
        return response

    async def _next_piece(self, reply: aiohttp.ClientResponse) -> bytes:
        try:
            if reply.content.is_eof():
                return reply.content.read_nowait()
            async with asyncio.timeout(self._client.timeout):
                return await reply.content.readany()
        except _FAILURES as error:
            raise connection_failure(str(reply.url.origin()), error, self._client.timeout) from None


def _reply_headers(
    exchange: Exchange, reply: aiohttp.ClientResponse, also_drop: tuple[str, ...] = ()
) -> CIMultiDict[str]:
    headers = end_to_end(reply.headers, also_drop)
    headers.setdefault("Server", SERVER_NAME)
    headers.update(exchange.headers())
    if location := headers.get("Location"):
        # vLLM redirects to its own address, which would lead the client around the proxy.
        own = f"{reply.url.origin()}/"
        if location.startswith(own):
            headers["Location"] = "/" + location.removeprefix(own).lstrip("/")
    return headers


def _reason(reply: aiohttp.ClientResponse) -> str:
    return writable(reply.reason or "")


def _cut(request: web.BaseRequest, *, reset: bool) -> None:
    """End the connection with no last chunk, so that the client sees the reply is incomplete.

    HTTP/1.0 has no chunks, and only a reset tells a cut from an end.
    """
    transport = request.transport
    if transport is None or transport.is_closing():
        return
    if reset:
        linger_none = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, linger_none
        )
        transport.abort()
    else:
        transport.close()
