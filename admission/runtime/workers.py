"""Run parsing and tokenizing off the event loop, in lanes that keep small work clear of large."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")

# Work on less input than this is cheaper than the trip to a thread.
_INLINE_BYTES = 8192
_SMALL_BYTES = 64 * 1024
_MEDIUM_BYTES = 1024 * 1024
# A request on a new connection takes about five turns of the loop to be accepted and answered.
_REST_TURNS = 8
_LONGEST_REST_SECONDS = 0.05
_given_up = ContextVar[threading.Event | None]("given_up", default=None)


class _Lane:
    """Work waits on the event loop for a thread, so a loop that is behind starts no more of it.

    The JSON parser holds the interpreter's lock from start to end, which stops the loop. So a
    lane can rest after each piece of work, for some turns of the loop, which then catches up.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, threads: int, rest_turns: int) -> None:
        self._loop = loop
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="count")
        self._places = asyncio.Semaphore(threads)
        self._rest_turns = rest_turns

    async def run(self, work: Callable[[], Result]) -> Result:
        def ended(future: asyncio.Future[Result]) -> None:
            future.exception()  # or asyncio would log one that nobody waited for
            rest = min((self._loop.time() - started) / 4, _LONGEST_REST_SECONDS)
            self._rest(self._rest_turns, rest / _REST_TURNS)

        await self._places.acquire()
        started = self._loop.time()
        given_up = threading.Event()
        running = self._loop.run_in_executor(self._threads, _call, work, given_up)
        running.add_done_callback(ended)
        try:
            # A thread cannot be cancelled, so its place stays taken until it has ended.
            return await asyncio.shield(running)
        finally:
            given_up.set()
            del running  # a failure's traceback would hold it, and so the body, in a cycle

    def _rest(self, turns: int, each: float) -> None:
        if turns:
            self._loop.call_later(each, self._rest, turns - 1, each)
        else:
            self._places.release()


class _Lanes:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._small = _Lane(loop, threads=2, rest_turns=0)
        self._medium = _Lane(loop, threads=2, rest_turns=_REST_TURNS)
        self._large = _Lane(loop, threads=1, rest_turns=_REST_TURNS)

    def for_size(self, size: int) -> _Lane:
        if size <= _SMALL_BYTES:
            return self._small
        if size <= _MEDIUM_BYTES:
            return self._medium
        return self._large


@lru_cache(maxsize=1)
def _lanes_of(loop: asyncio.AbstractEventLoop) -> _Lanes:
    return _Lanes(loop)


async def run(size: int, work: Callable[[], Result]) -> Result:
    """Do `work` on `size` bytes of input. If the caller is cancelled, the work is given up."""
    if size <= _INLINE_BYTES:
        return _call(work, None)
    lanes = _lanes_of(asyncio.get_running_loop())
    return await lanes.for_size(size).run(work)


def checkpoint() -> None:
    """Call between the steps of long work, to stop it once nobody waits for its result."""
    given_up = _given_up.get()
    if given_up and given_up.is_set():
        raise CancelledError


def _call(work: Callable[[], Result], given_up: threading.Event | None) -> Result:
    _given_up.set(given_up)
    try:
        return work()
    except StopIteration as error:  # a future cannot hold one, and would never be done
        raise RuntimeError("the work raised StopIteration") from error
