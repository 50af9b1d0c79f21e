"""Listen, serve until a signal, drain, and stop."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from aiohttp import web
from yarl import URL

from admission import __version__
from admission.config.certificate import Tls
from admission.config.settings import Settings
from admission.core.errors import BadSetting
from admission.gate.gate import open_gate
from admission.runtime import descriptors, system
from admission.runtime.client import MAX_HEADER_BYTES, MAX_HEADERS
from admission.runtime.logs import capture_library_logs, log, never_blocking, timed
from admission.server import heads
from admission.server.app import App
from admission.server.reload import Reloads, warn_of_open_doors
from admission.server.terminal import describe_start

# Also how long a new connection may take to send its headers. Above the 60 s of load balancers.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096
_DRAIN_POLL_SECONDS = 0.02
SERVER_OPTIONS: dict[str, Any] = {
    "auto_decompress": False,
    "access_log": None,
    "keepalive_timeout": _KEEP_ALIVE_SECONDS,
    "max_line_size": MAX_HEADER_BYTES,
    "max_field_size": MAX_HEADER_BYTES,
    "max_headers": MAX_HEADERS,
}


async def serve(settings: Settings, load_again: Callable[[], Settings]) -> None:
    """Run the proxy until a signal stops it. `load_again` gives the settings for a reload."""
    stops: asyncio.Queue[None] = asyncio.Queue()
    async with open_gate(settings) as gate:
        app = App(gate)
        gc.freeze()  # or each full collection would stop to walk all that the imports made
        system.raise_file_limit()
        system.on_stop(partial(stops.put_nowait, None))
        with never_blocking():
            async with serving(app, stops):
                system.on_reload(Reloads(app, load_again).ask)
                # Listening, not /readyz: a model may load for longer than any start timeout.
                system.notify_systemd("READY=1")
                await stops.get()
                system.notify_systemd("STOPPING=1")


@contextlib.asynccontextmanager
async def serving(app: App, stops: asyncio.Queue[None] | None = None) -> AsyncIterator[str]:
    """Listen until the block ends, and then drain. Anything in `stops` cuts that short."""
    capture_library_logs()
    server = heads.Server(app.handle, app.count_malformed, **SERVER_OPTIONS)
    # The drain below owns the deadline, so aiohttp's own is next to none.
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    watches = (
        asyncio.create_task(app.gate.watch.run()),
        asyncio.create_task(descriptors.keep_watching()),
    )
    try:
        yield await _listen(runner, app.settings, app.tls)
        await _drain(app, server, stops or asyncio.Queue())
    finally:
        for watch in watches:
            watch.cancel()
        app.cutting = True
        await runner.cleanup()
        await app.close()


async def _drain(app: App, server: web.Server, stops: asyncio.Queue[None]) -> None:
    app.draining = True
    requests = app.capacity.requests
    stopping = f"Stopping. Requests still to finish: {requests}."
    log("info", "draining", partial(timed, stopping), requests=requests)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(app.settings.drain_timeout):
            while _busy(app, server) and stops.empty():
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
    log("info", "stopped", requests_cut=app.capacity.requests)


async def _listen(runner: web.ServerRunner, settings: Settings, tls: Tls | None) -> str:
    context = tls.listening if tls else None
    site = web.TCPSite(runner, settings.host, settings.port, backlog=_BACKLOG, ssl_context=context)
    try:
        await site.start()
    except OSError as error:
        where = f"{settings.host}:{settings.port}"
        raise BadSetting(f"--host and --port: cannot listen on {where}: {error.strerror}") from None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = str(URL.build(scheme="https" if tls else "http", host=host, port=runner.addresses[0][1]))
    log(
        "info",
        "listening",
        partial(describe_start, url, settings),
        host=settings.host,
        port=runner.addresses[0][1],
        upstream=settings.upstream,
        cap=settings.cap,
        key_required=settings.requires_key,
        tls=tls is not None,
        version=__version__,
    )
    warn_of_open_doors(settings)
    descriptors.warn_if_too_few(settings.max_inflight)
    return url


def _busy(app: App, server: web.Server) -> bool:
    """Whether a request is in progress, or a finished reply waits in a buffer for a slow client."""
    if app.capacity.requests > 0:
        return True
    transports = [connection.transport for connection in server.connections]
    return any(transport and transport.get_write_buffer_size() for transport in transports)
