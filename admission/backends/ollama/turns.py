"""Keep a preflight beside its request. Another between them would empty the cache or reload."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from admission.core.job import Caller
from admission.core.jsonbody import JsonObject

# By then the request has reached Ollama's own queue.
_LONGEST_HOLD_SECONDS = 1.0


class Turn:
    """One request's sole use of a model."""

    def __init__(self, lock: asyncio.Lock) -> None:
        self._lock = lock
        self._has_ended = False
        # How long it lasts after the preflight.
        self.hold_seconds = 0.0

    def hold_as_long_as(self, reply: JsonObject) -> None:
        """Hold it for as long as the preflight took, which is the work that holding it saves."""
        durations = [reply.get("load_duration"), reply.get("prompt_eval_duration")]
        nanoseconds = sum(duration for duration in durations if isinstance(duration, int))
        self.hold_seconds = min(nanoseconds / 1e9, _LONGEST_HOLD_SECONDS)

    def end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._lock.release()


class Turns:
    """A queue for each model."""

    def __init__(self) -> None:
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    @asynccontextmanager
    async def take(self, model: str, caller: Caller) -> AsyncIterator[Turn]:
        """Wait for a turn. It ends a little after the block does, or with the request."""
        lock = self._locks.setdefault(model, asyncio.Lock())
        await lock.acquire()
        turn = Turn(lock)
        try:
            yield turn
        finally:
            caller.lifetime.callback(turn.end)
            asyncio.get_running_loop().call_later(turn.hold_seconds, turn.end)
