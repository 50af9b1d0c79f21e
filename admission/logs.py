"""One line per event on standard error: readable on a terminal, JSON anywhere else."""

import contextlib
import json
import logging
import re
import sys
import time
import traceback
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Literal

Level = Literal["info", "warning", "error"]

_NEEDS_NO_QUOTES = re.compile(r"[\w./:@-]+", re.ASCII)


def log(level: Level, event: str, **fields: object) -> None:
    write([line(level, event, fields)])


def line(level: Level, event: str, fields: Mapping[str, object]) -> str:
    given = {name: value for name, value in fields.items() if value is not None}
    if _on_terminal():
        pairs = " ".join(f"{name}={_readable(value)}" for name, value in given.items())
        return f"{time.strftime('%H:%M:%S')} {level.upper():7} {event} {pairs}\n"
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level, "event": event, **given}) + "\n"


def write(lines: Iterable[str]) -> None:
    # A log reader that went away must not take requests down with it.
    with contextlib.suppress(OSError):
        sys.stderr.write("".join(lines))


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
