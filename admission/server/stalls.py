"""Notice a stream that has stopped at either end, with no timer for each chunk."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto

from admission.runtime import system

# A slow reader shows only when its system makes room, which it does about 128 kB at a time.
READER_PATIENCE_SECONDS = 180.0
_LOOKS_PER_LIMIT = 4
# A look also tells the watch that the server is still sending.
_LONGEST_LOOK_SECONDS = 7.5


class Side(Enum):
    SERVER = auto()
    CLIENT = auto()


class StallTimer:
    """Looks at a stream now and then, and calls back if one side has kept it waiting too long."""

    def __init__(
        self,
        transport: asyncio.Transport | None,
        *,
        server_limit: float,
        server_stalled: Callable[[], None],
        client_stalled: Callable[[], None],
        moved: Callable[[], None],
    ) -> None:
        self.waiting_for = Side.SERVER
        self._transport = transport
        self._limits = {Side.SERVER: server_limit, Side.CLIENT: READER_PATIENCE_SECONDS}
        self._on_stall = {Side.SERVER: server_stalled, Side.CLIENT: client_stalled}
        self._on_move = moved
        self._loop = asyncio.get_running_loop()
        self._waits = 0
        # The number of waits and the untaken bytes, when either was last seen to change.
        self._progress = 0, 0
        self._progress_at = self._loop.time()
        self._timer = self._look_later()

    def wait_for(self, side: Side) -> None:
        """Note that the relay has moved on, and now waits for this side."""
        self.waiting_for = side
        self._waits += 1

    def stop(self) -> None:
        self._timer.cancel()

    def _look_later(self) -> asyncio.TimerHandle:
        seconds = min(self._limits.values()) / _LOOKS_PER_LIMIT
        return self._loop.call_later(min(seconds, _LONGEST_LOOK_SECONDS), self._look)

    def _look(self) -> None:
        side = self.waiting_for
        now = self._loop.time()
        untaken = self._untaken() if side is Side.CLIENT else 0
        progress = self._waits, untaken
        if progress != self._progress:
            self._progress = progress
            self._progress_at = now
            self._on_move()
        elif now - self._progress_at >= self._limits[side]:
            self._on_stall[side]()
            return
        self._timer = self._look_later()

    def _untaken(self) -> int:
        """The bytes written that the client has not taken, in the kernel's buffer too.

        That buffer holds megabytes, so a slow reader can go on for long before a write returns.
        """
        if self._transport is None or self._transport.is_closing():
            return 0
        descriptor = self._transport.get_extra_info("socket").fileno()
        return self._transport.get_write_buffer_size() + system.unsent_bytes(descriptor)
