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
from admission.server.capacity import Body, Reservation
from admission.server.headers import encoding_of

# The longest a client may stall in sending its request.
CLIENT_PATIENCE_SECONDS = 30.0
# A slower trickle than this uses the patience up too.
_LEAST_BYTES_PER_SECOND = 1024
_STEPS_AT_ONCE = 4096
_INFLATED_AT_ONCE_BYTES = 1024 * 1024
# Copying a larger body stalls the loop, and several often come to their end together.
_JOINED_ON_THE_LOOP_BYTES = 4 * 1024 * 1024


async def read_body(request: web.BaseRequest, reservation: Reservation, limit: int) -> Body:
    """Read a body of at most `limit` bytes, before and after it is decompressed."""
    if not request.body_exists:
        return Body(b"", reservation)
    encoding = encoding_of(request.headers)
    if encoding and encoding not in ENCODINGS:
        raise invalid(f"Content-Encoding {encoding[:40]!r} is not one of {', '.join(ENCODINGS)}.")
    declared = request.content_length or 0
    _check_size(declared, limit)
    reservation.check_room(declared)
    await invite_body(request)

    pieces = await _gather(arriving(request), reservation, limit)
    if encoding:
        compressed_size = sum(map(len, pieces))
        pieces = await _gather(inflated(pieces, encoding), reservation, limit)
        reservation.add(-compressed_size)
    size = sum(map(len, pieces))
    if size <= _JOINED_ON_THE_LOOP_BYTES:
        return Body(b"".join(pieces), reservation)
    return Body(await workers.run(size, partial(b"".join, pieces)), reservation)


async def invite_body(request: web.BaseRequest) -> None:
    """Tell a client that waits for leave to send its body to go ahead."""
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def arriving(request: web.BaseRequest) -> AsyncIterator[bytes]:
    """Give a body's pieces. Waiting for one uses the patience up, and its bytes earn some back."""
    now = asyncio.get_running_loop().time
    patience = CLIENT_PATIENCE_SECONDS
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
    """Decompress a body on a thread, a little at a time, so that its reader can stop."""
    decoder = Decoder(encoding)
    steps = (output for piece in pieces for output in decoder.feed(piece))
    damaged = f"The body is declared as {encoding}, but is damaged or cut short."
    try:
        while outputs := await asyncio.to_thread(_take_some, steps):
            for output in outputs:
                if output:
                    yield output
    except CORRUPT:
        raise invalid(damaged) from None
    if not decoder.ended:
        raise invalid(damaged)


def _take_some(steps: Iterator[bytes]) -> list[bytes]:
    """Take enough steps to be worth the trip to a thread, even where each gives nothing."""
    outputs = []
    size = 0
    for output in itertools.islice(steps, _STEPS_AT_ONCE):
        outputs.append(output)
        size += len(output)
        if size >= _INFLATED_AT_ONCE_BYTES:
            break
    return outputs


async def _gather(
    pieces: AsyncIterator[bytes], reservation: Reservation, limit: int
) -> list[bytes]:
    kept = []
    size = 0
    async for piece in pieces:
        size += len(piece)
        _check_size(size, limit)
        reservation.hold(len(piece))
        kept.append(piece)
    return kept


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body, decompressed, is over {limit} bytes (--max-body-bytes)."
        raise Refusal(Code.BODY_TOO_LARGE, message)
