"""Run parsing and tokenizing off the event loop, in lanes that keep small work clear of large."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

# Work on less input than this is cheaper than the trip to a thread.
_INLINE_BYTES = 8192
_SMALL_BYTES = 64 * 1024
_MEDIUM_BYTES = 1024 * 1024
# A request on a new connection takes about five turns of the loop to be accepted and answered.
_REST_TURNS = 8
_LONGEST_REST_SECONDS = 0.05


class _Task(Generic[Result]):
    """Stands in a thread's queue for the work, so that work which is given up is let go of."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.work: Callable[[], Result] | None = work

    def perform(self) -> Result:
        if self.work is None:
            raise CancelledError
        _here.task = self
        try:
            return self.work()
        finally:
            _here.task = None


class _Lane:
    """Work waits on the event loop for a thread, so a loop that is behind starts no more of it."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="count")
        self._places = asyncio.Semaphore(threads)

    async def run(self, work: Callable[[], Result]) -> Result:
        async with self._places:
            return await self._perform(work)

    async def _perform(self, work: Callable[[], Result]) -> Result:
        task = _Task(work)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, task.perform)
        finally:
            task.work = None


class _RestingLane(_Lane):
    """The JSON parser holds the interpreter's lock from start to end, which stops the loop.

    So the largest bodies go one at a time, and the loop catches up between them. Its rest is
    counted in turns as well as in time, because one turn is long while many bodies are arriving.
    """

    def __init__(self) -> None:
        super().__init__(threads=1)
        self._rested_at = 0.0

    async def _perform(self, work: Callable[[], Result]) -> Result:
        for turns_left in range(_REST_TURNS, 0, -1):
            await asyncio.sleep((self._rested_at - time.monotonic()) / turns_left)
        started = time.monotonic()
        try:
            return await super()._perform(work)
        finally:
            ended = time.monotonic()
            self._rested_at = ended + min((ended - started) / 4, _LONGEST_REST_SECONDS)


class _LoopLane:
    """Work that stays on the event loop. All that arrives in one turn is done in one go.

    A request passes through more code than the processor's cache holds, so each step costs much
    less when several requests take it together.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []

    def run(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        if not self._waiting:
            self._loop.call_soon(self._perform)
        result: asyncio.Future[Result] = self._loop.create_future()
        self._waiting.append((work, result))
        return result

    def _perform(self) -> None:
        while self._waiting:
            work, result = self._waiting.pop(0)
            try:
                if not result.cancelled():
                    result.set_result(work())
            except Exception as error:
                result.set_exception(error)


class _Lanes:
    """The lanes of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._tiny = _LoopLane(loop)
        self._small, self._medium, self._large = _Lane(2), _Lane(2), _RestingLane()

    def for_size(self, size: int) -> _LoopLane | _Lane:
        if size <= _INLINE_BYTES:
            return self._tiny
        if size <= _SMALL_BYTES:
            return self._small
        return self._medium if size <= _MEDIUM_BYTES else self._large


class _ThisThread(threading.local):
    # On an event loop's thread.
    lanes: _Lanes | None = None
    # On a lane's thread.
    task: _Task[Any] | None = None


_here = _ThisThread()


async def run(size: int, work: Callable[[], Result]) -> Result:
    """Do `work` on `size` bytes of input. If the caller is cancelled, the work is given up."""
    loop, lanes = asyncio.get_running_loop(), _here.lanes
    if lanes is None or lanes.loop is not loop:
        lanes = _here.lanes = _Lanes(loop)
    return await lanes.for_size(size).run(work)


def checkpoint() -> None:
    """Call between the steps of long work, to stop it once nobody waits for its result."""
    if _here.task and _here.task.work is None:
        raise CancelledError
