"""Read a request's body whole and decompressed, within the limits on size and time.

aiohttp's own decompression is off: after a refusal it would go on inflating what it discards.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator
from functools import partial

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError

from admission.apis.compression import CORRUPT, ENCODINGS, Decoder
from admission.core.errors import Code, Refusal, invalid
from admission.runtime import workers
from admission.server.capacity import Reservation
from admission.server.headers import encoding_of

# The longest a client may stall in sending its request.
CLIENT_PATIENCE_SECONDS = 30.0
# A slower trickle than this uses the patience up too.
_LEAST_BYTES_PER_SECOND = 1024
_READ_AT_ONCE_BYTES = 64 * 1024
# Copying a larger body stalls the loop, and several often come to their end together.
_JOINED_ON_THE_LOOP_BYTES = 4 * 1024 * 1024


async def read_body(request: web.BaseRequest, reservation: Reservation, limit: int) -> bytes:
    if not request.body_exists:
        return b""
    if (encoding := encoding_of(request.headers)) and encoding not in ENCODINGS:
        raise invalid(f"Content-Encoding {encoding[:40]!r} is not one of {', '.join(ENCODINGS)}.")
    declared = request.content_length or 0
    _check_size(declared, limit)
    reservation.check_room(declared)
    await invite_body(request)
    pieces = await _gather(arriving(request), reservation, limit)
    if encoding:
        raw, pieces = pieces, await _gather(inflated(pieces, encoding), reservation, limit)
        reservation.add(-sum(map(len, raw)))
    if (size := sum(map(len, pieces))) <= _JOINED_ON_THE_LOOP_BYTES:
        return b"".join(pieces)
    return await workers.run(size, partial(b"".join, pieces))


async def invite_body(request: web.BaseRequest) -> None:
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def arriving(request: web.BaseRequest) -> AsyncIterator[bytes]:
    """The body's pieces. Only the time spent waiting for the client counts against it."""
    now, patience = asyncio.get_running_loop().time, CLIENT_PATIENCE_SECONDS
    while not request.content.at_eof():
        asked_at = now()
        try:
            async with asyncio.timeout(patience):
                piece = await request.content.readany()
        except TimeoutError:
            message = f"The request's body stalled for {CLIENT_PATIENCE_SECONDS:g} s."
            raise Refusal(Code.REQUEST_TIMEOUT, message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise invalid("The request's chunked framing is broken.") from None
        earned = len(piece) / _LEAST_BYTES_PER_SECOND - (now() - asked_at)
        patience = min(patience + earned, CLIENT_PATIENCE_SECONDS)
        yield piece


async def inflated(pieces: list[bytes], encoding: str) -> AsyncIterator[bytes]:
    decoder = Decoder(encoding)
    steps = (step for piece in pieces for step in decoder.feed(piece))
    try:
        while made := await asyncio.to_thread(_some_of, steps):
            for step in filter(None, made):
                yield step
        if not decoder.ended:
            raise EOFError
    except CORRUPT:
        raise invalid(f"The body is declared as {encoding}, but is damaged or cut short.") from None


def _some_of(steps: Iterator[bytes]) -> list[bytes]:
    """Enough to be worth the trip to a thread, even where each member is empty."""
    made, size = [], 0
    for step in itertools.islice(steps, 4096):
        made.append(step)
        if (size := size + len(step)) >= 1 << 20:
            break
    return made


async def _gather(
    pieces: AsyncIterator[bytes], reservation: Reservation, limit: int
) -> list[bytes]:
    kept, size = [], 0
    async for piece in pieces:
        _check_size(size := size + len(piece), limit)
        reservation.hold(len(piece))
        kept.append(piece)
        if size > _READ_AT_ONCE_BYTES:
            await reservation.take_turn()
    return kept


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body, decompressed, is over {limit} bytes (--max-body-bytes)."
        raise Refusal(Code.BODY_TOO_LARGE, message)
