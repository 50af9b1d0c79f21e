"""The reference shim, on a thread of the test's process."""

import asyncio
import contextlib
import json
import socket
import tempfile
import threading
from pathlib import Path

from admission.shim import reference_shim

from tests.standins.base import StandIn
from tests.standins.vllm import Vllm
from tests.support.proxy import Endpoint, free_port
from tests.support.servers import tokens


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


class Shim(StandIn):
    """A relay to the reference shim, so that it can be given the faults of any other stand-in."""

    def __init__(self, max_state_tokens):
        super().__init__(max_state_tokens)
        self._folder = tempfile.TemporaryDirectory()
        self._engine = Vllm().start()
        self._engine.afterwards = lambda seen: self.afterwards(seen)
        limit = {"max_state_tokens": max_state_tokens}
        self._inner = ShimServer(self._engine.url, Path(self._folder.name), prompt=limit).start()
        self.needs = self._inner.flags[2:]

    def restart(self, max_state_tokens):
        self.max_model_len = self._inner.shim.contract.max_state_tokens = max_state_tokens

    def close(self):
        super().close()
        self._inner.stop()
        self._engine.close()
        self._folder.cleanup()

    def posts(self):
        return dict.fromkeys(reference_shim.DECISION_PREFIXES)

    async def handle(self, request):
        body = await request.read()
        reply = await asyncio.to_thread(self._inner.send, request.method, request.path, body)
        if body and reply.status == 200:
            self.cuts += tokens(str(json.loads(body)["state"])) > self.max_model_len
        return await self.send_back(request, reply.json, reply.status)
