"""Read a stream from a server that may cut, so that it never ends as if all were well."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable

import aiohttp

from admission.apis.compression import CORRUPT, ENCODINGS, Decoder
from admission.apis.streams import ClosingEvents
from admission.server.headers import encoding_of

# Is given a stream's closing events. It gives what is to be sent in their place, and whether the
# stream may go on after that.
Conclude = Callable[[list[bytes]], tuple[bytes, bool]]


async def checked_pieces(
    reply: aiohttp.ClientResponse, watch: Callable[[bytes], None], conclude: Conclude
) -> AsyncGenerator[bytes, None]:
    """Give the stream's pieces, decompressed. `watch` sees each before `conclude` is called."""
    closing = ClosingEvents(one_per_line=reply.content_type == "application/x-ndjson")
    async for piece in _decompressed(reply):
        watch(piece)
        yield closing.feed(piece)
        if closing.are_complete:
            ending, may_go_on = conclude(closing.take())
            yield ending
            if not may_go_on:
                return
    yield closing.finish()
    if closing.are_complete:
        ending, _ = conclude(closing.take())
        yield ending


async def _decompressed(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    encoding = encoding_of(reply.headers)
    if encoding and encoding not in ENCODINGS:
        raise aiohttp.ClientPayloadError
    decoder = Decoder(encoding) if encoding else None
    async for piece in reply.content.iter_any():
        if decoder is None:
            yield piece
            continue
        try:
            for step in decoder.feed(piece):
                yield step
        except CORRUPT:
            raise aiohttp.ClientPayloadError from None
