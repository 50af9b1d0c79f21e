import resource
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.proxy import Proxy
from tests.support.servers import ShimServer, Vllm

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


def pytest_addoption(parser):
    parser.addoption("--generating-vllm", metavar="URL", help="a vLLM that serves SmolLM2 as smol")
    parser.addoption("--vendor-shim", metavar="FILE", help="the vendor's file, for tests/real")


class Stack:
    """Starts servers, and stops them all when the test or the module ends."""

    def __init__(self, exits, folder):
        self._exits = exits
        self._folder = folder

    def vllm(self, *arguments, start=True):
        vllm = Vllm(*arguments)
        self._exits.callback(vllm.close)
        return vllm.start() if start else vllm

    def shim(self, vllm, *arguments, **options):
        shim = ShimServer(vllm.url, self._folder, *arguments, **options)
        self._exits.callback(shim.stop)
        return shim.start()

    def proxy(self, behind, *flags, ready=True, **options):
        upstream = getattr(behind, "flags", ["--upstream", behind.url]) if behind else []
        proxy = self._exits.enter_context(Proxy(*upstream, *flags, **options))
        return proxy.wait_ready() if ready else proxy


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


@pytest.fixture(scope="module")
def proxy(shared, shared_vllm):
    return shared.proxy(shared_vllm, "--cap", 500)
