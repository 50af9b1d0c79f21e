"""The proxy on the test's own event loop, which starts in milliseconds."""

import asyncio
import contextlib
import contextvars
import inspect
import io
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from unittest import mock

from admission import cli
from admission.commands.arguments import parse_arguments, settings_from
from admission.gate.gate import open_gate
from admission.server.app import App
from admission.server.lifecycle import SERVER_OPTIONS
from admission.server.reload import warn_of_open_doors
from tests.support.proxy import PATIENCE, Endpoint, clean_env

# Where the proxy that is running in this task keeps its log.
log_lines = contextvars.ContextVar("log_lines")


async def soon(condition, patience=PATIENCE):
    """Wait until `condition`, which may be a coroutine function, gives something true."""
    deadline = time.monotonic() + patience
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)


def environment(env):
    return mock.patch.dict(os.environ, clean_env(**(env or {})), clear=True)


def settings_of(flags, env=None):
    with environment(env):
        _, options = parse_arguments([str(flag) for flag in flags])
        return settings_from(options)


@dataclass
class Done:
    returncode: int
    stdout: str
    stderr: str


def run(*arguments, env=None, stdin=b""):
    """Run a command that ends by itself."""
    with (
        environment(env),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        mock.patch.object(signal, "signal"),  # the handlers are the test runner's
        mock.patch.object(signal, "pthread_sigmask"),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        status = cli.main([str(one) for one in arguments])
    return Done(status, stdout.getvalue(), stderr.getvalue())


class Proxy:
    """Requests go through the plain client, on a thread, so that they are sent just as given."""

    @classmethod
    async def start(cls, exits, raw_server, flags, env):
        self = cls()
        self._lines = []
        log_lines.set(self._lines)
        with environment(env):
            settings = settings_of(flags, env)
            self.gate = await exits.enter_async_context(open_gate(settings))
            self.app = App(self.gate)
            exits.push_async_callback(self.app.close)
        server = await raw_server(self.app.handle, **SERVER_OPTIONS)
        warn_of_open_doors(settings)
        self._watching = asyncio.create_task(self.gate.watch.run())
        exits.callback(self._watching.cancel)
        self.url = f"http://127.0.0.1:{server.port}"
        self._plain = Endpoint(self.url)
        return self

    async def stop_watching(self):
        self._watching.cancel()
        await asyncio.wait([self._watching])

    async def send(self, *request):
        return await asyncio.to_thread(self._plain.send, *request)

    async def get(self, *request):
        return await asyncio.to_thread(self._plain.get, *request)

    async def post(self, *request):
        reply = await asyncio.to_thread(self._plain.post, *request)
        await self.written()
        return reply

    async def written(self):
        """Wait for the ledger's thread."""
        if keeper := self.app.pipeline.bookkeeper:
            await keeper.scribe.written(keeper.head(), None)

    async def metric(self, name, **labels):
        return await asyncio.to_thread(self._plain.metric, name, **labels)

    async def verdict(self, path, body):
        return (await self.post(f"/admission/check{path}", body)).json

    async def limits(self):
        return (await self.get("/admission/limits")).json

    def log_text(self):
        return "".join(self._lines)

    def events(self, name):
        return [line for line in map(json.loads, self._lines) if line["event"] == name]

    async def wait_ready(self):
        async def ready():
            return (await self.get("/readyz")).status == 200

        await soon(ready)
        return self

    async def wait_not_ready(self, naming=""):
        async def reason():
            why = (await self.get("/readyz")).json.get("reason", "")
            return naming in why and why

        return await soon(reason)
