"""The servers behind the proxy, on threads of the test process so that tests can look inside."""

import asyncio
import contextlib
import json
import socket
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from admission.shim import reference_shim
from aiohttp import web

from admission.testing.simulator import MODEL, SimulatedVllm
from admission.tokenizer.local import load_pretrained
from tests.support.proxy import Endpoint, free_port

tokenizer = cache(load_pretrained)


def tokens(text):
    return len(tokenizer(MODEL).encode(text, add_special_tokens=False))


def words(count):
    """A text of exactly `count` tokens."""
    return "a" + " a" * (count - 1) if count else ""


@dataclass
class Seen:
    method: str
    target: str
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Vllm(SimulatedVllm, Endpoint):
    """The demo's simulator, which also records requests and can be told to misbehave."""

    def __init__(self, max_model_len=8192):
        SimulatedVllm.__init__(self, tokenizer(MODEL), max_model_len, "smol")
        Endpoint.__init__(self, f"http://127.0.0.1:{free_port()}")
        self.seen = []
        # The length of each prompt that it has run.
        self.ran = []
        # Handlers that answer in the simulator's place, by path.
        self.instead = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._runner = None

    def received(self, path):
        return [seen for seen in self.seen if seen.target.partition("?")[0] == path]

    def answer(self, path, body, status=200, content_type="application/json"):
        async def handler(request):
            raw = body if isinstance(body, bytes) else json.dumps(body).encode()
            return web.Response(body=raw, status=status, content_type=content_type)

        self.instead[path] = handler

    def start(self):
        self.call(self._start())
        return self

    def stop(self):
        if self._runner:
            self.call(self._runner.cleanup())
            self._runner = None

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        @web.middleware
        async def record(request, handler):
            self.seen.append(
                Seen(request.method, request.raw_path, request.headers, await request.read())
            )
            return await self.instead.get(request.path, handler)(request)

        app = self.application()
        app.middlewares.insert(0, record)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            auto_decompress=False,
            shutdown_timeout=0.01,
            max_field_size=1 << 16,
            max_line_size=1 << 16,
            max_headers=256,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()

    def usage(self, prompts):
        usage = super().usage(prompts)
        self.ran += map(len, prompts)
        return usage

    def content_text(self, content):
        """An image takes more tokens the larger it is, as with a vision model."""
        parts = content if isinstance(content, list) else []
        sizes = [len(part["image_url"]["url"]) // 16 for part in parts if "image_url" in part]
        slots = "".join(f"<filename>{'<gh_stars>' * size}<filename>" for size in sizes)
        return slots + super().content_text(content)


class ShimServer(Endpoint):
    def __init__(self, vllm_url, folder, module=reference_shim, *, prompt=None, **config):
        super().__init__(f"http://127.0.0.1:{free_port()}")
        self.module = module
        self.vllm_url = vllm_url
        self.config = json.loads(
            Path(reference_shim.__file__).with_name("serve_config.json").read_text()
        )
        self.config |= {"model": "smol", **config}
        self.config["prompt"] |= {"max_state_tokens": 300, **(prompt or {})}
        config_path = folder / f"serve_config_{self.port}.json"
        config_path.write_text(json.dumps(self.config))
        self.flags = [
            "--upstream",
            self.url,
            "--shim",
            module.__file__,
            "--shim-config",
            config_path,
        ]
        self._server = None

    def start(self):
        module, connections = self.module, []
        self.shim = module.Shim(
            module.Contract(self.config, {}), module.VLLM(self.vllm_url, "smol"), 0
        )

        class Server(reference_shim.Server):
            def process_request(self, request, address):
                connections.append(request)
                super().process_request(request, address)

        self._connections = connections
        self.handler = module.make_handler(self.shim)
        self._server = Server(("127.0.0.1", self.port), self.handler)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
