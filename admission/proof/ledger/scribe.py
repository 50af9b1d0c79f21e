"""Write a ledger on a thread, so that a disk which stalls holds up only those who wait for it."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from admission.core.errors import BadSetting
from admission.proof.ledger.format import Line, RunLine
from admission.proof.ledger.writer import Writer
from admission.runtime.logs import log

PATIENCE_SECONDS = 3.0
# Any more are lost, which the report then shows as a gap.
_MOST_WAITING = 10_000
_STALLED = "the ledger cannot be written: its disk has stalled (--ledger)"


class Scribe:
    def __init__(self, path: Path) -> None:
        self._path, self._writer = path, _open(path)
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()
        # The `run` line that the file last got. What follows a torn line must have one again.
        self._head: RunLine | None = None
        self._is_first = True
        self._failure = ""
        self._busy_since: float | None = None
        threading.Thread(target=self._work, name="ledger", daemon=True).start()

    @property
    def fault(self) -> str:
        return _STALLED if self._has_stalled else self._failure

    def write(self, head: RunLine, line: Line | None = None) -> None:
        self._later(partial(self._append, head, line))

    async def written(self, head: RunLine, line: Line | None) -> str:
        """Wait until the kernel has the line. It gives the reason if that failed."""

        def append() -> None:
            self._append(head, line)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(results.put_nowait, self._failure)

        loop, results = asyncio.get_running_loop(), asyncio.Queue[str]()
        self._later(append)
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self._has_stalled else PATIENCE_SECONDS):
                return await results.get()
        return _STALLED

    def reopen(self, path: Path | None) -> None:
        """The next line goes to whatever file has the name. A new name is tried at once."""

        def swap() -> None:
            self._writer.close()
            self._writer, self._head = opened or self._writer, None

        opened = _open(path) if path and path != self._path else None
        self._path = path or self._path
        self._jobs.put(swap)

    def close(self) -> None:
        self._jobs.put(None)

    @property
    def _has_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > PATIENCE_SECONDS

    def _later(self, job: Callable[[], None]) -> None:
        if self._jobs.qsize() < _MOST_WAITING:
            self._jobs.put(job)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._busy_since = time.monotonic()
            job()
            self._busy_since = None
        self._writer.close()

    def _append(self, head: RunLine, line: Line | None) -> None:
        try:
            if head is not self._head:
                self._writer.append(head | {"first": self._is_first})
                self._head, self._is_first = head, False
            if line:
                self._writer.append(line)
            self._failure = ""
        except OSError as error:
            failure = f"the ledger cannot be written: {error.strerror} (--ledger)"
            if failure != self._failure:
                log("error", "ledger_failed", reason=failure)
            self._head, self._failure = None, failure


def _open(path: Path) -> Writer:
    try:
        return Writer(path)
    except OSError as error:
        raise BadSetting(f"--ledger: cannot open {path}: {error.strerror}") from None
