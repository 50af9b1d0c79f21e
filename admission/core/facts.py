"""The one kind of store for what is learnt about a running server.

A server can change with no outage, as when a new replica with another chat template takes over its
address. So each fact expires, and is measured again when it is next needed. The facts of one
server expire together, so that one which was derived from another cannot outlive it.
"""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from cachetools import TLRUCache

Fact = TypeVar("Fact")

# A change is noticed within 30 s. The rest of that time is for measuring again.
LIFETIME_SECONDS = 25.0
# That something is missing may be a passing fault, so it is believed for less long.
NEGATIVE_SECONDS = 10.0
# For what cannot change while the server stays the same, such as a fact about a model's digest.
LASTING = math.inf
_UNKNOWN: Any = object()


class Facts:
    """Facts by key. When it is full, the one that was used least recently goes."""

    def __init__(self, most: int = 1024, seconds: float | None = None) -> None:
        """All its facts expire every so many `seconds`, which is LIFETIME_SECONDS if not given."""
        self._seconds = seconds
        self._began = time.monotonic()
        self._entries = TLRUCache[Hashable, Any](most, self._expiry, timer=time.monotonic)
        # Worker threads read the facts too, and even a read changes the cache's order.
        self._entries_lock = threading.Lock()
        self._asking: dict[Hashable, asyncio.Lock] = {}

    def get(self, key: Hashable, default: Any = None) -> Any:
        with self._entries_lock:
            return self._entries.get(key, default)

    def put(self, key: Hashable, fact: object) -> None:
        with self._entries_lock:
            self._entries[key] = fact

    def forget(self) -> None:
        """Drop every fact."""
        with self._entries_lock:
            self._entries.clear()

    async def learn(self, key: Hashable, ask: Callable[[], Awaitable[Fact]]) -> Fact:
        """Give a fact, and call `ask` if it is not known. Requests that wait share that call."""
        fact: Fact = self.get(key, _UNKNOWN)
        if fact is not _UNKNOWN:
            return fact
        try:
            async with self._asking.setdefault(key, asyncio.Lock()):
                fact = self.get(key, _UNKNOWN)
                if fact is _UNKNOWN:
                    fact = await ask()
                    self.put(key, fact)
                return fact
        finally:
            self._asking.pop(key, None)

    def _expiry(self, key: Hashable, fact: object, now: float) -> float:
        """None and False are negative facts, such as that a route is missing."""
        period = self._seconds or LIFETIME_SECONDS
        seconds_left = period - (now - self._began) % period
        if fact is None or fact is False:
            seconds_left = min(seconds_left, NEGATIVE_SECONDS)
        return now + seconds_left
