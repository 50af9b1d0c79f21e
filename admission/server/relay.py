"""Send a request on exactly once, and pass its reply back as it comes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import aiohttp
from aiohttp import HttpVersion11, web
from multidict import CIMultiDict
from yarl import URL

from admission.apis.compression import ENCODINGS
from admission.backends.probe import Site
from admission.core.errors import Code, Refusal
from admission.runtime import system
from admission.runtime.client import FAILURES, connection_failure
from admission.runtime.reply import check_ended_well
from admission.server.auth import KEY_HEADERS
from admission.server.body import arriving, inflated
from admission.server.capacity import Body
from admission.server.exchange import SERVER_NAME, Exchange
from admission.server.headers import encoding_of, end_to_end, writable
from admission.server.stalls import Side, StallTimer

# A request goes on to another host, and the proxy has met its `Expect`.
_FOR_THE_PROXY = ("Host", "Expect")
# These no longer hold once a body has been decompressed.
_OF_THE_ENCODED_BODY = ("Content-Length", "Content-Encoding")
# Nor do these, once a body's bytes have changed in any way.
_DIGESTS = ("Content-Digest", "Repr-Digest", "Digest", "Content-MD5")
_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
# A reply that was held back is written in pieces too, so that a client that stalls is noticed.
_PIECE_BYTES = 65536


def is_stream(reply: aiohttp.ClientResponse) -> bool:
    return reply.headers.get("Content-Type", "").startswith(_STREAM_TYPES)


class Relay:
    """Moves bytes between the clients and the server."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._client = site.client

    async def send(
        self,
        exchange: Exchange,
        origin: str,
        host: str | None,
        *,
        body: Body | None = None,
        keeps_body: bool = False,
        target: str = "",
    ) -> aiohttp.ClientResponse:
        """Send a request on, and give its reply as soon as the head has come.

        The body is released as soon as it has gone, unless it is small or `keeps_body` is set.
        Use the reply in `async with`: leaving early closes it, which stops the generation.
        """
        request = exchange.request
        client = self._client
        is_upload = exchange.api.uploads and request.body_exists
        headers = self._request_headers(exchange, host, is_upload=is_upload)
        url = URL(origin + (target or request.rel_url.raw_path_qs), encoded=True)
        exchange.sent_at = time.perf_counter()
        try:
            async with asyncio.timeout(client.timeout) as deadline:
                data: AsyncIterator[bytes] | aiohttp.Payload | None = None
                if is_upload:
                    data = self._upload(request, deadline)
                elif body and len(body.content) > _PIECE_BYTES and not keeps_body:
                    headers["Content-Length"] = str(len(body.content))
                    data = _sent_and_released(body)
                elif body and body.content:
                    data = aiohttp.BytesPayload(body.content)
                reply = await client.session.request(
                    request.method, url, headers=headers, data=data, allow_redirects=False
                )
        except FAILURES as error:
            if isinstance(error.__cause__, Refusal):  # the upload's client stalled
                raise error.__cause__ from None
            raise connection_failure(origin, error, client.timeout) from None
        client.heard[origin] = time.monotonic()
        return reply

    def _request_headers(
        self, exchange: Exchange, host: str | None, *, is_upload: bool
    ) -> CIMultiDict[str]:
        dropped: tuple[str, ...] = _FOR_THE_PROXY
        if not is_upload:
            dropped += _OF_THE_ENCODED_BODY
        was_decompressed = encoding_of(exchange.request.headers) and not is_upload
        if was_decompressed or exchange.written or exchange.rewrote:
            dropped += _DIGESTS
        headers = end_to_end(exchange.request.headers, dropped)
        if host is not None:
            headers["Host"] = host
        if self._site.settings.requires_key:
            for name in KEY_HEADERS:
                headers.popall(name, None)
            # A health probe or a CORS preflight needs no key, so it must not be lent one.
            if exchange.sender.has_key:
                headers.update(self._client.credentials)
        return headers

    async def _upload(
        self, request: web.BaseRequest, deadline: asyncio.Timeout
    ) -> AsyncIterator[bytes]:
        """Give an upload's pieces. The server's time does not run while the client is awaited."""

        def set_deadline(when: float | None) -> None:
            with suppress(RuntimeError):  # the server has answered already
                deadline.reschedule(when)

        now = asyncio.get_running_loop().time
        set_deadline(None)
        async for piece in arriving(request):
            set_deadline(now() + self._client.timeout)
            yield piece
            set_deadline(None)
        set_deadline(now() + self._client.timeout)

    async def read(self, reply: aiohttp.ClientResponse, hold: Callable[[int], None]) -> bytes:
        """Read a whole reply, and decompress it. `hold` is charged for each piece."""
        origin = str(reply.url.origin())
        pieces = []
        try:
            while not reply.content.at_eof():
                async with asyncio.timeout(self._client.timeout):
                    pieces.append(await reply.content.readany())
                hold(len(pieces[-1]))
            check_ended_well(reply)
        except FAILURES as error:
            raise connection_failure(origin, error, self._client.timeout) from None
        encoding = encoding_of(reply.headers)
        if not encoding:
            return b"".join(pieces)

        why = f"{origin} sent a reply that cannot be decompressed"
        if encoding not in ENCODINGS:
            raise Refusal(Code.UPSTREAM_UNREACHABLE, why)
        whole = bytearray()
        try:
            async for piece in inflated(pieces, encoding):
                hold(len(piece))
                whole += piece
        except Refusal as refusal:
            if refusal.code is Code.OVERLOADED:
                raise
            raise Refusal(Code.UPSTREAM_UNREACHABLE, why) from None
        return bytes(whole)

    async def respond(
        self, exchange: Exchange, reply: aiohttp.ClientResponse, payload: bytes
    ) -> web.StreamResponse:
        """Answer with a reply that was read whole and decompressed, and perhaps added to."""
        headers = _reply_headers(exchange, reply, _OF_THE_ENCODED_BODY + _DIGESTS)
        headers["Content-Length"] = str(len(payload))
        pieces = (
            payload[start : start + _PIECE_BYTES] for start in range(0, len(payload), _PIECE_BYTES)
        )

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

        headers = _reply_headers(exchange, reply, _OF_THE_ENCODED_BODY + _DIGESTS)
        return await self._pour(exchange, reply, headers, next_piece)

    async def _pour(
        self,
        exchange: Exchange,
        reply: aiohttp.ClientResponse,
        headers: CIMultiDict[str],
        next_piece: Callable[[], Awaitable[bytes]],
        watch: Callable[[bytes], None] | None = None,
    ) -> web.StreamResponse:
        """Write each piece to the client as it comes. If either side fails, cut the reply."""
        request = exchange.request
        client = self._client
        origin = str(reply.url.origin())
        reason = writable(reply.reason or "")
        response = web.StreamResponse(status=reply.status, reason=reason, headers=headers)
        exchange.status = reply.status
        is_http_1_0 = request.version < HttpVersion11
        if is_http_1_0:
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
                timer.wait_for(Side.CLIENT)
                await response.write(piece)
                timer.wait_for(Side.SERVER)
                if watch:
                    watch(piece)
            check_ended_well(reply)
        except (ConnectionError, *FAILURES) as error:
            client_is_gone = request.transport is None or request.transport.is_closing()
            if client_is_gone or timer.waiting_for is Side.CLIENT:
                exchange.client_left = True
                _cut(request, reset=True)
            else:
                exchange.refusal = connection_failure(origin, error, client.timeout)
                _cut(request, reset=is_http_1_0)
        finally:
            timer.stop()
        return response


async def _sent_and_released(body: Body) -> AsyncIterator[bytes]:
    """aiohttp would keep plain bytes until the reply's head has come, which can take minutes."""
    yield body.content
    body.release()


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
