"""Read a stream from a server that may cut, so that it never ends as if all were well."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import NamedTuple

import aiohttp

from admission.apis.compression import CORRUPT, ENCODINGS, Decoder
from admission.apis.streams import ClosingEvents
from admission.server.headers import encoding_of


class Ending(NamedTuple):
    """What is sent in place of a stream's closing events."""

    payload: bytes
    # Nothing more of the stream may follow it.
    is_final: bool


Conclude = Callable[[list[bytes]], Ending]


async def checked_pieces(
    reply: aiohttp.ClientResponse, watch: Callable[[bytes], None], conclude: Conclude
) -> AsyncGenerator[bytes, None]:
    """Give the stream's pieces, decompressed. `watch` sees each before `conclude` is called."""
    closing = ClosingEvents(one_per_line=reply.content_type == "application/x-ndjson")
    async for piece in _decompressed(reply):
        watch(piece)
        yield closing.feed(piece)
        if closing.are_complete:
            ending = conclude(closing.take())
            yield ending.payload
            if ending.is_final:
                return
    yield closing.finish()
    if closing.are_complete:
        yield conclude(closing.take()).payload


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
