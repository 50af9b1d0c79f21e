"""Run parsing and tokenizing off the event loop, in lanes that keep small work clear of large."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# Work on less input than this is cheaper than the trip to a thread.
_INLINE_BYTES = 8192
_SMALL_BYTES = 64 * 1024
_MEDIUM_BYTES = 1024 * 1024
# A request on a new connection takes about five turns of the loop to be accepted and answered.
_REST_TURNS = 8
_LONGEST_REST_SECONDS = 0.05


class _Lane:
    """Work waits on the event loop for a thread, so a loop that is behind starts no more of it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, threads: int) -> None:
        self._loop = loop
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="count")
        self._places = asyncio.Semaphore(threads)

    async def run(self, work: Callable[[], Result]) -> Result:
        await self._places.acquire()
        given_up = threading.Event()
        try:
            # A thread cannot be cancelled, so its place stays taken until it has ended.
            return await asyncio.shield(self._start(work, given_up))
        finally:
            given_up.set()

    def _start(
        self, work: Callable[[], Result], given_up: threading.Event
    ) -> asyncio.Future[Result]:
        def perform() -> Result:
            _here.given_up = given_up
            return _call(work)

        def ended(future: asyncio.Future[Result]) -> None:
            future.exception()  # or asyncio would log one that nobody waited for
            self._free_place(self._loop.time() - started)

        started, running = self._loop.time(), self._loop.run_in_executor(self._threads, perform)
        running.add_done_callback(ended)
        return running

    def _free_place(self, worked: float) -> None:
        self._places.release()


class _RestingLane(_Lane):
    """The JSON parser holds the interpreter's lock from start to end, which stops the loop.

    So the largest bodies go one at a time, and the loop catches up between them. Its rest is
    counted in turns as well as in time, because one turn is long while many bodies are arriving.
    """

    def _free_place(self, worked: float) -> None:
        self._rest(_REST_TURNS, min(worked / 4, _LONGEST_REST_SECONDS) / _REST_TURNS)

    def _rest(self, turns: int, each: float) -> None:
        if turns:
            self._loop.call_later(each, self._rest, turns - 1, each)
        else:
            self._places.release()


class _Lanes:
    """The lanes of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._small, self._medium = _Lane(loop, 2), _Lane(loop, 2)
        self._large = _RestingLane(loop, 1)

    def for_size(self, size: int) -> _Lane:
        if size <= _SMALL_BYTES:
            return self._small
        return self._medium if size <= _MEDIUM_BYTES else self._large


class _ThisThread(threading.local):
    # On an event loop's thread.
    lanes: _Lanes | None = None
    # On a lane's thread.
    given_up: threading.Event | None = None


_here = _ThisThread()


async def run(size: int, work: Callable[[], Result]) -> Result:
    """Do `work` on `size` bytes of input. If the caller is cancelled, the work is given up."""
    if size <= _INLINE_BYTES:
        return _call(work)
    loop, lanes = asyncio.get_running_loop(), _here.lanes
    if lanes is None or lanes.loop is not loop:
        lanes = _here.lanes = _Lanes(loop)
    return await lanes.for_size(size).run(work)


def checkpoint() -> None:
    """Call between the steps of long work, to stop it once nobody waits for its result."""
    if _here.given_up and _here.given_up.is_set():
        raise CancelledError


def _call(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except StopIteration as error:  # a future cannot hold one, and would never be done
        raise RuntimeError("the work raised StopIteration") from error
