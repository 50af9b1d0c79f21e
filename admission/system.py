"""Every call that differs by platform."""

import asyncio
import contextlib
import fcntl
import os
import resource
import signal
import socket
import struct
import termios
from collections.abc import Callable

import uvloop

run = uvloop.run


def hold_reloads() -> None:
    """Until `on_reload` has been called, the signal waits."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})


def on_reload(reload: Callable[[], None]) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})


def on_stop(stop: Callable[[], None]) -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop)


def raise_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def notify_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
            sock.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)


def unsent_bytes(descriptor: int) -> int:
    """What the kernel still holds of all that was written to a socket."""
    with contextlib.suppress(OSError):
        return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])
    return 0
