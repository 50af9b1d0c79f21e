"""One line per event on standard error: readable on a terminal, JSON anywhere else."""

import contextlib
import json
import logging
import os
import queue
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from logging.handlers import QueueListener
from pathlib import Path
from typing import Literal, TextIO

Level = Literal["debug", "info", "warning", "error"]

_RANKS = {"debug": 0, "info": 1, "warning": 2, "error": 3}
_EXPLAINING_FIELDS = ("reason", "note")
# About 2 MB, which is some seconds of the heaviest traffic.
_MOST_LINES_WAITING = 10_000
_LAST_WORDS_SECONDS = 1


class _Sink(QueueListener):
    """Standard error. Behind a thread, a reader that stops costs lines and not requests."""

    def __init__(self) -> None:
        self.waiting = queue.Queue[str](_MOST_LINES_WAITING)
        super().__init__(self.waiting)
        self.least_rank = _RANKS["info"]
        self.in_background = False
        self.dropped = 0
        # Takes the place of standard error.
        self.file: TextIO | None = None

    @property
    def stream(self) -> TextIO:
        return self.file or sys.stderr

    def write(self, line: str) -> None:
        try:
            if self.in_background:
                self.waiting.put_nowait(line)
            else:
                self.stream.write(line)
        except (OSError, queue.Full):
            self.dropped += 1

    def handle(self, record: object) -> None:
        """Write a line, but not through sys.stderr, whose lock a stuck thread would hold."""
        data = str(record).encode()
        try:
            while data:
                written = os.write(self.stream.fileno(), data)
                data = data[written:]
        except OSError:
            self.dropped += 1


sink = _Sink()


@contextlib.contextmanager
def never_blocking() -> Iterator[None]:
    """Write the log from a thread until the block ends."""
    sink.start()
    sink.in_background = True
    try:
        yield
    finally:
        # Stopping the listener would wait for ever on a reader that has stopped.
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while sink.waiting.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)
        sink.in_background = False


@contextlib.contextmanager
def to_file(path: Path) -> Iterator[None]:
    """Write the log to a file until the block ends."""
    with path.open("a", encoding="utf-8", buffering=1) as file:
        sink.file = file
        try:
            yield
        finally:
            sink.file = None


def coloured(text: str) -> str:
    return text if os.environ.get("NO_COLOR") else f"\x1b[31m{text}\x1b[0m"


def set_level(level: Level) -> None:
    sink.least_rank = _RANKS[level]


def log(
    level: Level, event: str, for_a_person: Callable[[], str] | None = None, /, **fields: object
) -> None:
    """Log an event with its fields, but for those that are None.

    On a terminal, `for_a_person` makes the line instead.
    """
    if _RANKS[level] < sink.least_rank:
        return
    present = {name: value for name, value in fields.items() if value is not None}
    is_terminal = sink.stream.isatty()
    if is_terminal and for_a_person:
        sink.write(for_a_person() + "\n")
    elif is_terminal:
        sink.write(_as_a_sentence(level, event, present) + "\n")
    else:
        sink.write(
            json.dumps({"time": timestamp(), "level": level, "event": event, **present}) + "\n"
        )


def timed(*lines: str) -> str:
    """Put the time before some lines for a terminal."""
    return time.strftime("%H:%M:%S  ") + "\n          ".join(lines)


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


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


def _as_a_sentence(level: Level, event: str, fields: dict[str, object]) -> str:
    """Word an event that has no line of its own: what happened, why, and then the details."""
    what = event.replace("_", " ").capitalize()
    why = [str(fields[name]) for name in _EXPLAINING_FIELDS if name in fields]
    details = [
        f"{name.replace('_', ' ')}: {_readable(value)}"
        for name, value in fields.items()
        if name not in _EXPLAINING_FIELDS
    ]
    text = f"{what}: {'; '.join(why)}" if why else what
    if details:
        text += f" ({'; '.join(details)})"
    line = timed(printable(text))
    return coloured(line) if level == "error" else line


def _readable(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    return str(value)
