"""Read a request's body whole and decompressed, within the limits on size and time.

aiohttp's own decompression is off: after a refusal it would go on inflating what it discards.
"""

import asyncio
from functools import partial

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError

from admission import workers
from admission.compression import CORRUPT, DECODERS
from admission.errors import Code, Refusal, invalid
from admission.server.capacity import Reservation

# The longest a client may stall in sending its request.
CLIENT_PATIENCE_SECONDS = 30.0
# A slower trickle than this uses the patience up too.
_LEAST_BYTES_PER_SECOND = 1024
# Copying a larger body stalls the loop, and several often come to their end together.
_JOINED_ON_THE_LOOP_BYTES = 4 * 1024 * 1024


async def read_body(request: web.BaseRequest, reservation: Reservation, limit: int) -> bytes:
    if not request.body_exists:
        return b""
    encoding = ",".join(request.headers.getall("Content-Encoding", ())).strip().lower()
    encoded = encoding not in ("", "identity")
    if encoded and encoding not in DECODERS:
        raise invalid(f"Content-Encoding {encoding[:40]!r} is not one of {', '.join(DECODERS)}.")
    declared = request.content_length or 0
    _check_size(declared, limit)
    reservation.check_room(declared)
    try:
        if request.content.is_eof():  # a small body comes with its headers
            raw = request.content.read_nowait()
            _check_size(len(raw), limit)
            reservation.hold(len(raw))
        else:
            await invite_body(request)
            raw = await _receive(request, reservation, limit)
    except (web.RequestPayloadError, HttpProcessingError):
        raise invalid("The request's chunked framing is broken.") from None
    return await _decompress(raw, encoding, reservation, limit) if encoded else raw


async def invite_body(request: web.BaseRequest) -> None:
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def _receive(request: web.BaseRequest, reservation: Reservation, limit: int) -> bytes:
    now = asyncio.get_running_loop().time
    deadline = now() + CLIENT_PATIENCE_SECONDS
    content, pieces, size = request.content, [], 0
    while not content.at_eof():
        if content.is_eof():
            piece = content.read_nowait()
        else:
            try:
                async with asyncio.timeout_at(deadline):
                    piece = await content.readany()
            except TimeoutError:
                message = f"The request's body stalled for {CLIENT_PATIENCE_SECONDS:g} s."
                raise Refusal(Code.REQUEST_TIMEOUT, message) from None
            earned = len(piece) / _LEAST_BYTES_PER_SECOND
            deadline = min(deadline + earned, now() + CLIENT_PATIENCE_SECONDS)
        size += len(piece)
        _check_size(size, limit)
        reservation.hold(len(piece))
        pieces.append(piece)
    return await _join(pieces, size)


async def _decompress(raw: bytes, encoding: str, reservation: Reservation, limit: int) -> bytes:
    decoded, pieces, size = DECODERS[encoding](raw), [], 0
    reservation.add(-len(raw))
    try:
        while piece := await asyncio.to_thread(next, decoded, b""):
            size += len(piece)
            _check_size(size, limit)
            reservation.hold(len(piece))
            pieces.append(piece)
    except CORRUPT:
        raise invalid(f"The body is declared as {encoding}, but is damaged or cut short.") from None
    return await _join(pieces, size)


async def _join(pieces: list[bytes], size: int) -> bytes:
    if size <= _JOINED_ON_THE_LOOP_BYTES:
        return b"".join(pieces)
    return await workers.run(size, partial(b"".join, pieces))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body, decompressed, is over {limit} bytes (--max-body-bytes)."
        raise Refusal(Code.BODY_TOO_LARGE, message)
