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
_LONGEST_REST_SECONDS = 0.05


class _Task(Generic[Result]):
    """Stands in the queue for the work, so that work which is given up is let go of at once."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.work: Callable[[], Result] | None = work


class _Running(threading.local):
    task: _Task[object] | None = None


_running = _Running()


class _Lane:
    def __init__(self, threads: int, *, rests: bool = False) -> None:
        self.threads = ThreadPoolExecutor(threads, thread_name_prefix="count")
        self._rests = rests
        self._rested_at = 0.0

    def perform(self, task: _Task[Result]) -> Result:
        if (rest := self._rested_at - time.monotonic()) > 0:
            time.sleep(rest)
        if task.work is None:
            raise CancelledError
        _running.task, started = task, time.monotonic()  # type: ignore[assignment]
        try:
            return task.work()
        finally:
            _running.task, ended = None, time.monotonic()
            if self._rests:
                self._rested_at = ended + min((ended - started) / 4, _LONGEST_REST_SECONDS)


class _LoopLane(threading.local):
    """Work that stays on the event loop. All that arrives in one turn is done in one go.

    A request passes through more code than the processor's cache holds, so each step costs much
    less when several requests take it together.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []

    def run(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop, self._waiting = loop, []
            loop.call_soon(self._perform)
        result: asyncio.Future[Result] = loop.create_future()
        self._waiting.append((work, result))
        return result

    def _perform(self) -> None:
        self._loop = None
        while self._waiting:
            work, result = self._waiting.pop(0)
            try:
                if not result.cancelled():
                    result.set_result(work())
            except Exception as error:
                result.set_exception(error)


_TINY = _LoopLane()
# The JSON parser holds the interpreter's lock from start to end. So the largest bodies take turns,
# and between two of them the event loop is left alone to catch up.
_SMALL, _MEDIUM, _LARGE = _Lane(2), _Lane(2), _Lane(1, rests=True)


async def run(size: int, work: Callable[[], Result]) -> Result:
    """Do `work` on `size` bytes of input. If the caller is cancelled, the work is given up."""
    if size <= _INLINE_BYTES:
        return await _TINY.run(work)
    lane = _SMALL if size <= 64 * 1024 else _MEDIUM if size <= 1024 * 1024 else _LARGE
    task = _Task(work)
    try:
        return await asyncio.get_running_loop().run_in_executor(lane.threads, lane.perform, task)
    finally:
        task.work = None


def checkpoint() -> None:
    """Call between the steps of long work, to stop it once nobody waits for its result."""
    if _running.task and _running.task.work is None:
        raise CancelledError
