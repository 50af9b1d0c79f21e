import asyncio
import gc
import resource
from contextlib import AsyncExitStack, ExitStack
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from admission.backends import watch
from admission.core import facts
from admission.gate import gate
from admission.runtime import logs
from tests.standins.shim import ShimServer
from tests.standins.vllm import Vllm
from tests.support import inprocess
from tests.support.proxy import Proxy

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# A thousand streams need more sockets than the usual soft limit allows.
_SOFT, _HARD = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (max(_SOFT, min(_HARD, 8192)), _HARD))


def pytest_collection_finish():
    """The SDKs' many classes last to the end, and every full collection would walk them."""
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--generating-vllm", metavar="URL", help="a vLLM that serves SmolLM2 as smol")
    parser.addoption("--pooling-vllm", metavar="URL", help="a vLLM that embeds or scores as smol")
    parser.addoption("--deciding-vllm", metavar="URL", help="a vLLM that serves /v1/systemone")
    parser.addoption("--sglang", metavar="URL", help="an SGLang that serves SmolLM2 as smol")
    parser.addoption("--vendor-shim", metavar="FILE", help="the vendor's file, for tests/real")
    parser.addoption("--drift-vllm", metavar="FOLDER", default=".venv-vllm", help="its environment")
    parser.addoption("--drift-ollama", metavar="VERSION", default="0.24.0")
    parser.addoption("--drift-llama-cpp", metavar="BUILD", default="9222")
    parser.addoption("--drift-requests", type=int, default=100, help="for each API and template")
    parser.addoption("--drift-seed", type=int, default=0)


class Stack:
    """Starts servers, and stops them all when the test or the module ends."""

    def __init__(self, exits, folder):
        self._exits = exits
        self._folder = folder

    def vllm(self, *arguments, start=True):
        return self.server(Vllm(*arguments), start=start)

    def server(self, simulated, *, start=True):
        self._exits.callback(simulated.close)
        return simulated.start() if start else simulated

    def shim(self, vllm, *arguments, **options):
        shim = ShimServer(vllm.url, self._folder, *arguments, **options)
        self._exits.callback(shim.stop)
        return shim.start()

    def proxy(self, behind, *flags, ready=True, **options):
        """The real entry point, in a process of its own."""
        proxy = self._exits.enter_context(Proxy(*_flags_for(behind), *flags, **options))
        return proxy.wait_ready() if ready else proxy


def _flags_for(behind):
    return getattr(behind, "flags", ["--upstream", behind.url]) if behind else []


_load_tokenizer = cache(gate.LocalTokenizer)


@pytest.fixture(autouse=True)
def _quick_in_process(monkeypatch):
    monkeypatch.setattr(gate, "LocalTokenizer", _load_tokenizer)
    logs.set_level("info")
    monkeypatch.setattr(facts, "LIFETIME_SECONDS", 3600)  # or a test's count of calls could vary
    monkeypatch.setattr(watch, "_POLL_SECONDS", 0.2)
    monkeypatch.setattr(watch, "_LEAST_POLL_SECONDS", 0.02)


@pytest.fixture
async def serve(aiohttp_raw_server, monkeypatch):
    """Starts a proxy in this process."""
    monkeypatch.setattr(logs.sink, "write", lambda line: inprocess.log_lines.get([]).append(line))
    async with AsyncExitStack() as exits:

        async def serve(behind, *flags, ready=True, env=None):
            flags = [*_flags_for(behind), *flags]
            # In a task, so that each proxy has a context, and a log, of its own.
            starting = inprocess.Proxy.start(exits, aiohttp_raw_server, flags, env)
            proxy = await asyncio.create_task(starting)
            return await proxy.wait_ready() if ready else proxy

        yield serve


@pytest.fixture
async def gate_with():
    """Opens a gate with some flags, which never looks for a server."""
    async with AsyncExitStack() as exits:

        async def gate_with(*flags):
            return await exits.enter_async_context(gate.open_gate(inprocess.settings_of(flags)))

        yield gate_with


@pytest.fixture
def start(tmp_path):
    with ExitStack() as exits:
        yield Stack(exits, tmp_path)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ExitStack() as exits:
        yield Stack(exits, tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="module")
def shared_vllm(shared):
    return shared.vllm()


@pytest.fixture
def vllm(shared_vllm):
    """The module's simulator, as new for each test."""
    shared_vllm.seen.clear()
    yield shared_vllm
    shared_vllm.instead.clear()


@pytest.fixture
async def proxy(serve, shared_vllm):
    return await serve(shared_vllm, "--cap", 500)
