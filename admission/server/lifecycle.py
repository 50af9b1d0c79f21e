"""Listen, serve until a signal, drain, and stop."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from admission import __version__, system
from admission.backends.client import MAX_HEADER_BYTES, MAX_HEADERS
from admission.config.certificate import Tls, load_certificate
from admission.config.settings import Settings
from admission.core.errors import BadSetting
from admission.gate import open_gate
from admission.logs import capture_library_logs, log, never_blocking
from admission.server.app import App
from admission.server.reload import reload, warn_of_open_doors

# Also how long a new connection may take to send its headers. Above the 60 s of load balancers.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096
_DRAIN_POLL_SECONDS = 0.02
SERVER_OPTIONS: dict[str, Any] = {
    "handler_cancellation": True,  # a client that leaves must stop its generation
    "auto_decompress": False,
    "access_log": None,
    "keepalive_timeout": _KEEP_ALIVE_SECONDS,
    "max_line_size": MAX_HEADER_BYTES,
    "max_field_size": MAX_HEADER_BYTES,
    "max_headers": MAX_HEADERS,
}


async def serve(settings: Settings, load_again: Callable[[], Settings]) -> None:
    certificate = load_certificate(settings)
    tls = Tls(certificate) if certificate else None
    async with open_gate(settings) as gate:
        app = App(gate)
        capture_library_logs()
        system.raise_file_limit()
        stops: asyncio.Queue[None] = asyncio.Queue()
        system.on_stop(partial(stops.put_nowait, None))
        system.on_reload(partial(reload, app, tls, load_again))
        server = web.Server(app.handle, **SERVER_OPTIONS)
        # The drain below owns the deadline, so aiohttp's own is next to none.
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        with never_blocking():
            watching = asyncio.create_task(gate.watch.run())
            try:
                await _listen(runner, settings, tls)
                await stops.get()
                await _drain(app, server, stops)
            finally:
                watching.cancel()
                await runner.cleanup()


async def _drain(app: App, server: web.Server, stops: asyncio.Queue[None]) -> None:
    app.draining = True
    system.notify_systemd("STOPPING=1")
    log("info", "draining", requests=app.capacity.requests)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(app.settings.drain_timeout):
            while _busy(app, server) and stops.empty():
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
    log("info", "stopped", requests_cut=app.capacity.requests)


async def _listen(runner: web.ServerRunner, settings: Settings, tls: Tls | None) -> None:
    context = tls.listening if tls else None
    site = web.TCPSite(runner, settings.host, settings.port, backlog=_BACKLOG, ssl_context=context)
    try:
        await site.start()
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
        key_required=settings.requires_key,
        tls=tls is not None,
        version=__version__,
    )
    warn_of_open_doors(settings)
    # Listening, not /readyz: a model may load for longer than any start timeout.
    system.notify_systemd("READY=1")


def _busy(app: App, server: web.Server) -> bool:
    """A finished reply may still wait in a buffer for a slow client."""
    transports = (connection.transport for connection in server.connections)
    return app.capacity.requests > 0 or any(t and t.get_write_buffer_size() for t in transports)
