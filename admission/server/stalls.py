"""Notice a stream that has stopped at either end, with no timer for each chunk."""

import asyncio
from collections.abc import Callable

from admission.runtime import system

# A slow reader shows only when its system makes room, which it does about 128 kB at a time.
READER_PATIENCE_SECONDS = 180.0
_LOOKS_PER_LIMIT = 4
# A look also tells the watch that the server is still sending.
_LONGEST_LOOK_SECONDS = 7.5


class StallTimer:
    """The relay adds 1 to `steps` after each read and each write, so an odd number is a write."""

    def __init__(
        self,
        transport: asyncio.Transport | None,
        *,
        server_limit: float,
        server_stalled: Callable[[], None],
        client_stalled: Callable[[], None],
        moved: Callable[[], None],
    ) -> None:
        self.steps = 0
        self._transport = transport
        self._limits = server_limit, READER_PATIENCE_SECONDS
        self._stalled = server_stalled, client_stalled
        self._moved = moved
        self._loop = asyncio.get_running_loop()
        self._last, self._since = (0, 0), self._loop.time()
        self._timer = self._later()

    def stop(self) -> None:
        self._timer.cancel()

    def _later(self) -> asyncio.TimerHandle:
        wait = min(min(self._limits) / _LOOKS_PER_LIMIT, _LONGEST_LOOK_SECONDS)
        return self._loop.call_later(wait, self._look)

    def _look(self) -> None:
        writing = self.steps % 2
        seen, now = (self.steps, self._untaken() if writing else 0), self._loop.time()
        if seen != self._last:
            self._last, self._since = seen, now
            self._moved()
        elif now - self._since >= self._limits[writing]:
            self._stalled[writing]()
            return
        self._timer = self._later()

    def _untaken(self) -> int:
        """The bytes written that the client has not taken, in the kernel's buffer too.

        That buffer holds megabytes, so a slow reader can go on for long before a write returns.
        """
        if self._transport is None or self._transport.is_closing():
            return 0
        descriptor = self._transport.get_extra_info("socket").fileno()
        return self._transport.get_write_buffer_size() + system.unsent_bytes(descriptor)
