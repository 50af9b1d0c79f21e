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
    def __init__(self, lock: asyncio.Lock) -> None:
        self._lock: asyncio.Lock | None = lock
        self.seconds = 0.0

    def keep_for(self, reply: JsonObject) -> None:
        """No longer than the work that it saves, so that a server with many slots loses little."""
        spent = (reply.get(name) for name in ("load_duration", "prompt_eval_duration"))
        seconds = sum(one for one in spent if isinstance(one, int)) / 1e9
        self.seconds = min(seconds, _LONGEST_HOLD_SECONDS)

    def end(self) -> None:
        if lock := self._lock:
            self._lock = None
            lock.release()


class Turns:
    def __init__(self) -> None:
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    @asynccontextmanager
    async def take(self, model: str, caller: Caller) -> AsyncIterator[Turn]:
        await (lock := self._locks.setdefault(model, asyncio.Lock())).acquire()
        turn = Turn(lock)
        try:
            yield turn
        finally:
            caller.lifetime.callback(turn.end)
            asyncio.get_running_loop().call_later(turn.seconds, turn.end)
