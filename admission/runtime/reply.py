"""A server's reply whose reader fails when the connection does.

Left to itself, aiohttp lets two failures pass. After a broken chunk it closes the connection and
leaves the reader waiting. And where only the close marks a reply's end, it takes a reset for that.
"""

import asyncio

import aiohttp
from aiohttp.connector import Connection


class Reply(aiohttp.ClientResponse):
    """The class of every reply that the proxy's client gets."""

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        # It must be asked for now, while the connection is still open.
        closed = None if connection.protocol is None else connection.protocol.closed
        if closed:
            # The connection may serve many more requests, so no callback is left to pile up.
            closed.remove_done_callback(_was_reset)
            closed.add_done_callback(_was_reset)
        await super().start(connection)
        if closed:
            self._watch(closed)
        return self

    def _watch(self, closed: asyncio.Future[None]) -> None:
        content = self.content
        is_chunked = "chunked" in self.headers.get("Transfer-Encoding", "").lower()
        ends_with_the_close = self.content_length is None and not is_chunked

        def fail_if_unfinished(_: object) -> None:
            if not (content.is_eof() or content.exception()):
                content.set_exception(aiohttp.ClientPayloadError())

        def at_the_end() -> None:
            closed.remove_done_callback(fail_if_unfinished)
            if ends_with_the_close and closed.done() and _was_reset(closed):
                content.set_exception(aiohttp.ClientPayloadError())

        closed.add_done_callback(fail_if_unfinished)
        content.on_eof(at_the_end)


def check_ended_well(reply: aiohttp.ClientResponse) -> None:
    """Raise if a reply that has been read to its end was in truth cut off."""
    if error := reply.content.exception():
        raise error


def _was_reset(closed: asyncio.Future[None]) -> bool:
    """This also takes the connection's error, which asyncio would log as one that nobody saw."""
    return not closed.cancelled() and closed.exception() is not None
