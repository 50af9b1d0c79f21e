"""The one kind of store for what is learnt about a running server."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from admission.core.job import Caller

Fact = TypeVar("Fact")

NEGATIVE_SECONDS = 10.0
_UNKNOWN: Any = object()


class Lesson(Exception):
    """The server must first be asked how it treats such a request.

    Reading a body makes no call. So the gate drops the body, awaits `learn`, and reads it again.
    """

    def __init__(self, learn: Callable[[Caller], Awaitable[object]]) -> None:
        self.learn = learn


class Facts:
    """A false value is a negative fact, such as a missing route, and it expires.

    When the store is full, the oldest fact goes. Any thread may read, and the event loop writes.
    """

    def __init__(self, most: int = 1024) -> None:
        self._most = most
        self._facts: dict[Hashable, tuple[Any, float]] = {}
        self._asking: dict[Hashable, asyncio.Lock] = {}

    def get(self, key: Hashable, default: Any = None) -> Any:
        fact, expiry = self._facts.get(key, (default, math.inf))
        return fact if time.monotonic() < expiry else default

    def put(self, key: Hashable, fact: object) -> None:
        self._facts[key] = (
            fact,
            math.inf if fact or fact == frozenset() else time.monotonic() + NEGATIVE_SECONDS,
        )
        if len(self._facts) > self._most:
            del self._facts[next(iter(self._facts))]

    async def learn(self, key: Hashable, ask: Callable[[], Awaitable[Fact]]) -> Fact:
        """Requests that need the same fact at once share one call of `ask`."""
        try:
            async with self._asking.setdefault(key, asyncio.Lock()):
                fact: Fact = self.get(key, _UNKNOWN)
                if fact is _UNKNOWN:
                    self.put(key, fact := await ask())
                return fact
        finally:
            self._asking.pop(key, None)

    def know(self, key: Hashable, ask: Callable[[Caller], Awaitable[Fact]]) -> Fact:
        """For code that cannot wait. It raises a Lesson if the fact is not known yet."""
        fact: Fact = self.get(key, _UNKNOWN)
        if fact is _UNKNOWN:
            raise Lesson(lambda caller: self.learn(key, lambda: ask(caller)))
        return fact


async def taught(attempt: Callable[[], Awaitable[Fact]], caller: Caller) -> Fact:
    """Try again after each Lesson."""
    while True:
        try:
            return await attempt()
        except Lesson as lesson:
            learn = lesson.learn
        # Out here the exception is gone, and the parsed body with it.
        await learn(caller)
