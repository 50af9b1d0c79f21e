"""Notice a reply that is late or has stopped, with no timer for each request or each chunk."""

import asyncio
import contextlib
import fcntl
import struct
import termios
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

Reply = TypeVar("Reply")

# A slow reader shows only when its system makes room, which it does about 128 kB at a time.
READER_PATIENCE_SECONDS = 180.0
_LOOKS_PER_LIMIT = 4
# A look also tells the watch that the server is still sending.
_LONGEST_LOOK_SECONDS = 7.5
_SWEEP_SECONDS = 0.1


class ReplyDeadlines:
    """One timer for all the requests that await the start of a reply."""

    def __init__(self) -> None:
        # The loop's time at which each waiting task is due. One that was overdue is taken out.
        self._due: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, reply: Awaitable[Reply], seconds: float) -> Reply:
        """As `asyncio.wait_for`, but up to one sweep late."""
        task = asyncio.current_task()
        assert task
        loop = task.get_loop()
        self._due[task] = loop.time() + seconds
        if self._timer is None:
            self._timer = loop.call_later(min(seconds, _SWEEP_SECONDS), self._sweep)
        try:
            return await reply
        except asyncio.CancelledError:
            if task not in self._due and not task.uncancel():
                raise TimeoutError from None
            raise
        finally:
            self._due.pop(task, None)

    def _sweep(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        for task in [task for task, due in self._due.items() if due <= now]:
            del self._due[task]
            task.cancel()
        self._timer = loop.call_later(_SWEEP_SECONDS, self._sweep) if self._due else None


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
        waiting = self._transport.get_write_buffer_size()
        with contextlib.suppress(OSError):
            descriptor = self._transport.get_extra_info("socket").fileno()
            waiting += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
        return waiting
