"""Listen, serve until a signal, drain, and stop."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import socket

from aiohttp import web

from admission import __version__
from admission.client import MAX_HEADER_BYTES, MAX_HEADERS
from admission.errors import BadSetting
from admission.logs import capture_library_logs, log
from admission.monitor import Monitor
from admission.server.app import App
from admission.startup import Setup

# Also how long a new connection may take to send its headers. Above the 60 s of load balancers.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096
_DRAIN_POLL_SECONDS = 0.02


async def serve(setup: Setup) -> None:
    settings = setup.settings
    capture_library_logs()
    _raise_file_limit()
    gc.freeze()  # or every full collection would walk all that the imports made
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    async with setup.client() as client:
        monitor = Monitor(setup, client)
        app = App(setup, client, monitor)
        server = web.Server(
            app.handle,
            handler_cancellation=True,  # a client that leaves must stop its generation
            auto_decompress=False,
            access_log=None,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )
        # The drain below owns the deadline, so aiohttp's own is next to none.
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        watching = asyncio.create_task(monitor.watch())
        try:
            await _listen(runner, setup)
            await signals.get()
            app.draining = True
            _notify_systemd("STOPPING=1")
            log("info", "draining", requests=app.capacity.requests)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(settings.drain_timeout):
                    while _busy(app, server) and signals.empty():
                        await asyncio.sleep(_DRAIN_POLL_SECONDS)
            log("info", "stopped", requests_cut=app.capacity.requests)
        finally:
            watching.cancel()
            await runner.cleanup()


async def _listen(runner: web.ServerRunner, setup: Setup) -> None:
    settings = setup.settings
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=_BACKLOG).start()
    except OSError as error:
        where = f"{settings.host}:{settings.port}"
        raise BadSetting(f"--host and --port: cannot listen on {where}: {error.strerror}") from None
    log(
        "info",
        "listening",
        host=settings.host,
        port=runner.addresses[0][1],
        upstream=settings.upstream,
        cap=settings.cap,
        key_required=settings.api_key is not None,
        version=__version__,
    )
    if settings.shadow:
        log("warning", "shadow", note="the promises are off: what would be refused is forwarded")
    # Listening, not /readyz: vLLM may load for longer than any start timeout.
    _notify_systemd("READY=1")


def _busy(app: App, server: web.Server) -> bool:
    """A finished reply may still wait in a buffer for a slow client."""
    transports = (connection.transport for connection in server.connections)
    return app.capacity.requests > 0 or any(t and t.get_write_buffer_size() for t in transports)


def _raise_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _notify_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
            sock.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
