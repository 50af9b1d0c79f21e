"""One line per event on standard error: readable on a terminal, JSON anywhere else."""

import contextlib
import json
import logging
import os
import re
import stat
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Literal

Level = Literal["debug", "info", "warning", "error"]

_RANKS = {"debug": 0, "info": 1, "warning": 2, "error": 3}
_JSON = json.JSONEncoder(check_circular=False)
_NEEDS_NO_QUOTES = re.compile(r"[\w./:@-]+", re.ASCII)
# About 2 MB, which is some seconds of the heaviest traffic.
_MOST_LINES_WAITING = 10_000
_BATCH_SECONDS = 0.02
_LAST_WORDS_SECONDS = 1


class _Sink:
    """Standard error. Behind a thread, a reader that stops costs lines and not requests."""

    def __init__(self) -> None:
        self.least_rank = _RANKS["info"]
        self.dropped = 0
        self._waiting: list[str] | None = None
        self._changed = threading.Condition()

    def write(self, lines: Sequence[str]) -> None:
        if self._waiting is None:
            self._write_now(lines)
            return
        with self._changed:
            room = _MOST_LINES_WAITING - len(self._waiting)
            self._waiting += lines[:room]
            self.dropped += max(len(lines) - room, 0)
            self._changed.notify_all()

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        waiting: list[str] = []
        self._waiting = waiting
        threading.Thread(target=self._drain, args=[waiting], daemon=True).start()
        try:
            yield
        finally:
            with self._changed:
                self._changed.wait_for(lambda: not waiting, _LAST_WORDS_SECONDS)
                self._waiting = None

    def _write_now(self, lines: Sequence[str]) -> None:
        try:
            sys.stderr.write("".join(lines))
        except OSError:
            self.dropped += len(lines)

    def _drain(self, waiting: list[str]) -> None:
        while True:
            with self._changed:
                lines = list(self._changed.wait_for(lambda: waiting))
            # Not through sys.stderr, whose lock a stuck thread would hold at the exit.
            data, failed = "".join(lines).encode(), False
            try:
                while data:
                    data = data[os.write(sys.stderr.fileno(), data) :]
            except OSError:
                failed = True
            with self._changed:
                del waiting[: len(lines)]
                self.dropped += len(lines) if failed else 0
                self._changed.notify_all()
            time.sleep(_BATCH_SECONDS)


_sink = _Sink()


def never_blocking() -> contextlib.AbstractContextManager[None]:
    """A pipe, a socket or a terminal can stop taking lines. A file has no reader to wait for."""
    mode = os.fstat(sys.stderr.fileno()).st_mode
    has_reader = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or _on_terminal()
    return _sink.in_background() if has_reader else contextlib.nullcontext()


def set_level(level: Level) -> None:
    _sink.least_rank = _RANKS[level]


def is_logged(level: Level) -> bool:
    return _RANKS[level] >= _sink.least_rank


def dropped_lines() -> int:
    return _sink.dropped


def log(level: Level, event: str, **fields: object) -> None:
    if is_logged(level):
        given = {name: value for name, value in fields.items() if value is not None}
        write([line(level, event, given)])


def line(level: Level, event: str, fields: Mapping[str, object]) -> str:
    if _on_terminal():
        pairs = " ".join(f"{name}={_readable(value)}" for name, value in fields.items())
        return f"{time.strftime('%H:%M:%S')} {level.upper():7} {event} {pairs}\n"
    return _JSON.encode({"time": timestamp(), "level": level, "event": event, **fields}) + "\n"


def write(lines: Sequence[str]) -> None:
    _sink.write(lines)


def timestamp() -> str:
    """The time in UTC, to the millisecond, as in ISO 8601."""
    second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{_to_the_second(second)}.{millisecond:03}+00:00"


@lru_cache(maxsize=1)
def _to_the_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def log_crash(event: str, error: BaseException, **fields: object) -> None:
    """Log where an exception came from, but not its message, which may quote a prompt or a key."""
    frames = traceback.extract_tb(error.__traceback__)
    trace = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
    log("error", event, exception=type(error).__name__, trace=trace, **fields)


def printable(text: str) -> str:
    """Escape what a terminal would act on, and what could start a line of its own."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def capture_library_logs() -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # aiohttp's parser errors quote the request's bytes, so only the type is kept.
        kind = record.exc_info[0] if record.exc_info else None
        summary = record.getMessage().partition("\n")[0]
        log("warning", "library", name=record.name, said=summary, exception=kind and kind.__name__)


@cache
def _on_terminal() -> bool:
    return sys.stderr.isatty()


def _readable(value: object) -> str:
    plain = isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value)
    return str(value) if plain else json.dumps(value)
