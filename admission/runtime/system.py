"""Every call that differs by platform. Windows lacks most of what is optional here."""

import asyncio
import contextlib
import importlib
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")

# Their Unix names are looked up as the program runs.
_os: Any = os
_signal: Any = signal
_socket: Any = socket


def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


_fcntl = _optional("fcntl")
_resource = _optional("resource")
_termios = _optional("termios")
_HAS_UNIX_SIGNALS = hasattr(signal, "SIGHUP")
# Its input ends only when the process that started it has died.
_WATCHDOG = "import os, signal, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), signal.SIGKILL)"


def run(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine, on uvloop where that exists."""
    uvloop = _optional("uvloop")
    with asyncio.Runner(loop_factory=uvloop.new_event_loop if uvloop else None) as runner:
        return runner.run(work)


def hold_reloads() -> None:
    """Make SIGHUP wait until `on_reload` has been called."""
    if _HAS_UNIX_SIGNALS:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, {_signal.SIGHUP})


def on_reload(reload: Callable[[], None]) -> None:
    if _HAS_UNIX_SIGNALS:
        _on(_signal.SIGHUP, reload)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {_signal.SIGHUP})


def on_stop(stop: Callable[[], None]) -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        _on(number, stop)


def _on(number: int, act: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(number, act)
    except NotImplementedError:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(act))


@contextlib.contextmanager
def child(command: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command, and pass signals on to it.

    It shares the terminal's process group. With no terminal it leads a group of its own, and
    whatever it leaves behind there is ended.
    """

    def send(number: int, frame: object = None) -> None:
        if process is None:
            early.append(number)
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if leads:
                _os.killpg(process.pid, number)
            elif number not in from_the_keyboard:  # the terminal has sent those to both
                process.send_signal(number)

    process: subprocess.Popen[bytes] | None = None
    leads = _HAS_UNIX_SIGNALS and not _has_terminal()
    # The signals that come before the process exists.
    early: list[int] = []
    from_the_keyboard = {signal.SIGINT, getattr(signal, "SIGQUIT", signal.SIGINT)}
    numbers = {*from_the_keyboard, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}
    before = {number: signal.signal(number, send) for number in numbers}
    try:
        process = subprocess.Popen(command, env=env, process_group=0 if leads else None)
        for number in early:
            send(number)
        with _ended_if_we_die(process.pid, leads):
            yield process
    finally:
        if leads:
            send(_signal.SIGKILL)
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _ended_if_we_die(pid: int, leads_a_group: bool) -> Iterator[None]:
    """Have a process killed if this one is, which no handler of ours could do."""
    if not _HAS_UNIX_SIGNALS:
        yield
        return
    # A negative number names a whole group.
    target = pid
    if leads_a_group:
        target = -pid
    elif _os.getpgrp() == os.getpid():
        target = -os.getpid()  # the shell made this group for us, and the command shares it
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(target)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def raise_file_limit() -> None:
    """Allow more open files. A stream takes two, and the usual limit is 1,024, or 256 on macOS."""
    if _resource:
        _, hard = _resource.getrlimit(_resource.RLIMIT_NOFILE)
        for soft in 10240, hard:  # macOS refuses its own hard limit
            with contextlib.suppress(ValueError, OSError):
                _resource.setrlimit(_resource.RLIMIT_NOFILE, (soft, hard))


def file_limit() -> int | None:
    """Give the most files that may be open, or None if there is no such limit."""
    if not _resource:
        return None
    soft, _ = _resource.getrlimit(_resource.RLIMIT_NOFILE)
    return None if soft == _resource.RLIM_INFINITY else int(soft)


def notify_systemd(state: str) -> None:
    """Send a line to systemd, if that started the proxy."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # a socket in the abstract namespace
        address = "\0" + address[1:]
    with socket.socket(_socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
        sock.sendto(state.encode(), address)


def unsent_bytes(descriptor: int) -> int:
    """Give what the kernel still holds of all that was written to a socket, or 0 if unknown."""
    try:
        packed = _fcntl.ioctl(descriptor, _termios.TIOCOUTQ, bytes(4))
    except (OSError, AttributeError):
        return 0
    (size,) = struct.unpack("i", packed)
    return int(size)


def reset_on_close(sock: socket.socket) -> None:
    """Make the close of a socket a reset, which its peer cannot take for a clean end."""
    linger_none = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger_none)
