"""Send a request on exactly once, and pass its reply back as it comes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp import HttpVersion11, web
from multidict import CIMultiDict
from yarl import URL

from admission.backends.probe import Site
from admission.core.errors import Code, Refusal
from admission.runtime import system
from admission.runtime.client import connection_failure
from admission.server.auth import KEY_HEADERS
from admission.server.body import arriving, inflated
from admission.server.exchange import SERVER_NAME, Exchange
from admission.server.headers import encoding_of, end_to_end, writable
from admission.server.stalls import StallTimer

# The body goes on whole and decompressed, and to another host.
_RESTATED = ("Host", "Expect", "Content-Length", "Content-Encoding")
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)
_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
# A reply that was held back is written in pieces too, so that a client that stalls is noticed.
_PIECE_BYTES = 65536


def is_stream(reply: aiohttp.ClientResponse) -> bool:
    return reply.headers.get("Content-Type", "").startswith(_STREAM_TYPES)


class Relay:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._client = site.client

    async def send(
        self, exchange: Exchange, origin: str, payload: bytes, host: str | None, target: str = ""
    ) -> aiohttp.ClientResponse:
        """Use the reply in `async with`: leaving early closes it, which stops the generation."""
        request, client = exchange.request, self._client
        uploads = exchange.api.uploads and request.body_exists
        headers = end_to_end(request.headers, _RESTATED[:2] if uploads else _RESTATED)
        if host is not None:
            headers["Host"] = host
        if self._site.settings.requires_key:
            for name in KEY_HEADERS:
                headers.popall(name, None)
            # A health probe or a CORS preflight needs no key, so it must not be lent one.
            if exchange.sender.has_key:
                headers.update(client.credentials)
        url = URL(origin + (target or request.rel_url.raw_path_qs), encoded=True)
        exchange.sent_at = time.perf_counter()
        try:
            async with asyncio.timeout(client.timeout) as deadline:
                whole = aiohttp.BytesPayload(payload) if payload else None
                data = self._upload(request, deadline) if uploads else whole
                reply = await client.session.request(
                    request.method, url, headers=headers, data=data, allow_redirects=False
                )
        except _FAILURES as error:
            if isinstance(error.__cause__, Refusal):  # the upload's client stalled
                raise error.__cause__ from None
            raise connection_failure(origin, error, client.timeout) from None
        client.heard[origin] = time.monotonic()
        _fail_if_dropped(reply)
        return reply

    async def _upload(
        self, request: web.BaseRequest, deadline: asyncio.Timeout
    ) -> AsyncIterator[bytes]:
        """The server's time runs only while it has a piece to take, or the whole to answer."""

        def allow(seconds: float | None) -> None:
            with suppress(RuntimeError):  # the server has answered already
                deadline.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

        allow(None)
        async for piece in arriving(request):
            allow(self._client.timeout)
            yield piece
            allow(None)
        allow(self._client.timeout)

    async def read(self, reply: aiohttp.ClientResponse, hold: Callable[[int], None]) -> bytes:
        """The whole reply, decompressed."""
        pieces = []
        try:
            while not reply.content.at_eof():
                async with asyncio.timeout(self._client.timeout):
                    pieces.append(await reply.content.readany())
                hold(len(pieces[-1]))
        except _FAILURES as error:
            raise connection_failure(str(reply.url.origin()), error, self._client.timeout) from None
        if not (encoding := encoding_of(reply.headers)):
            return b"".join(pieces)
        whole = bytearray()
        try:
            async for piece in inflated(pieces, encoding):
                hold(len(piece))
                whole += piece
        except (Refusal, KeyError) as error:
            if isinstance(error, Refusal) and error.is_delay:
                raise
            why = f"{reply.url.origin()} sent a reply that cannot be decompressed"
            raise Refusal(Code.UPSTREAM_UNREACHABLE, why) from None
        return bytes(whole)

    async def respond(
        self, exchange: Exchange, reply: aiohttp.ClientResponse, payload: bytes
    ) -> web.StreamResponse:
        """Answer with a reply that was read whole and decompressed, and perhaps added to."""
        headers = _reply_headers(exchange, reply, ("Content-Length", "Content-Encoding"))
        headers["Content-Length"] = str(len(payload))
        pieces = (payload[at : at + _PIECE_BYTES] for at in range(0, len(payload), _PIECE_BYTES))

        async def next_piece() -> bytes:
            return next(pieces, b"")

        return await self._pour(exchange, reply, headers, next_piece)

    async def stream(
        self,
        exchange: Exchange,
        reply: aiohttp.ClientResponse,
        watch: Callable[[bytes], None] | None = None,
    ) -> web.StreamResponse:
        """Pass the reply on piece by piece, showing each to `watch` once it is on its way."""
        headers = _reply_headers(exchange, reply)
        return await self._pour(exchange, reply, headers, reply.content.readany, watch)

    async def stream_changed(
        self, exchange: Exchange, reply: aiohttp.ClientResponse, pieces: AsyncIterator[bytes]
    ) -> web.StreamResponse:
        """Answer with pieces that are made from the reply, decompressed, as it arrives."""

        async def next_piece() -> bytes:
            async for piece in pieces:
                if piece:
                    return piece
            return b""

        headers = _reply_headers(exchange, reply, ("Content-Length", "Content-Encoding"))
        return await self._pour(exchange, reply, headers, next_piece)

    async def _pour(
        self,
        exchange: Exchange,
        reply: aiohttp.ClientResponse,
        headers: CIMultiDict[str],
        next_piece: Callable[[], Awaitable[bytes]],
        watch: Callable[[bytes], None] | None = None,
    ) -> web.StreamResponse:
        request, client, origin = exchange.request, self._client, str(reply.url.origin())
        reason = writable(reply.reason or "")
        response = web.StreamResponse(status=reply.status, reason=reason, headers=headers)
        exchange.status = reply.status
        old_client = request.version < HttpVersion11
        if old_client:
            response.force_close()  # it has no chunks, so the close marks the end
        timer = StallTimer(
            request.transport,
            server_limit=client.timeout,
            server_stalled=lambda: reply.content.set_exception(TimeoutError()),
            client_stalled=lambda: _cut(request, reset=True),
            moved=lambda: client.heard.update({origin: time.monotonic()}),
        )
        try:
            await response.prepare(request)
            while piece := await next_piece():
                timer.steps += 1
                await response.write(piece)
                timer.steps += 1
                if watch:
                    watch(piece)
        except (ConnectionError, *_FAILURES) as error:
            if timer.steps % 2 or not request.transport or request.transport.is_closing():
                exchange.client_left = True
                _cut(request, reset=True)
            else:
                exchange.refusal = connection_failure(origin, error, client.timeout)
                _cut(request, reset=old_client)
        finally:
            timer.stop()
        return response


def _fail_if_dropped(reply: aiohttp.ClientResponse) -> None:
    """On a broken chunk aiohttp closes the connection, and leaves the body's reader waiting."""

    def fail(closed: object = None) -> None:
        if not (reply.content.is_eof() or reply.content.exception()):
            reply.content.set_exception(aiohttp.ClientPayloadError())

    protocol = reply.connection.protocol if reply.connection else None
    if protocol is not None and (closed := protocol.closed):
        # The connection may serve many more requests, so no callback is left to pile up.
        closed.remove_done_callback(_retrieve)
        closed.add_done_callback(_retrieve)
        closed.add_done_callback(fail)
        reply.content.on_eof(partial(_forget, closed, fail))
    elif protocol is not None:
        fail()


def _forget(closed: asyncio.Future[None], callback: Callable[[object], None]) -> None:
    closed.remove_done_callback(callback)


def _retrieve(closed: asyncio.Future[None]) -> None:
    """Or asyncio would log the connection's error as one that nobody saw."""
    if not closed.cancelled():
        closed.exception()


def _reply_headers(
    exchange: Exchange, reply: aiohttp.ClientResponse, also_drop: tuple[str, ...] = ()
) -> CIMultiDict[str]:
    headers = end_to_end(reply.headers, also_drop)
    headers.setdefault("Server", SERVER_NAME)
    headers.update(exchange.headers())
    if is_stream(reply):
        headers["X-Accel-Buffering"] = "no"  # or an nginx in front holds the stream back
    if location := headers.get("Location"):
        # A server redirects to its own address, which would lead the client around the proxy.
        own = f"{reply.url.origin()}/"
        if location.startswith(own):
            headers["Location"] = "/" + location.removeprefix(own).lstrip("/")
    return headers


def _cut(request: web.BaseRequest, *, reset: bool) -> None:
    """End the connection with no last chunk, so that the client sees the reply is incomplete.

    HTTP/1.0 has no chunks, and only a reset tells a cut from an end.
    """
    transport = request.transport
    if transport is None or transport.is_closing():
        return
    if reset:
        system.reset_on_close(transport.get_extra_info("socket"))
        transport.abort()
    else:
        transport.close()
