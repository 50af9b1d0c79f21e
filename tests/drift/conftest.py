from contextlib import AsyncExitStack

import aiohttp
import pytest

from admission.gate.gate import open_gate
from tests.support.inprocess import settings_of


@pytest.fixture
async def session():
    # vLLM drops a connection after an error of its own, which the next request would meet.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        yield session


@pytest.fixture
async def gate_for():
    """Opens a gate that has found its server."""
    async with AsyncExitStack() as exits:

        async def gate_for(url, *flags):
            settings = settings_of(["--upstream", url, *flags])
            gate = await exits.enter_async_context(open_gate(settings))
            await gate.watch.look()
            assert not gate.watch.state.reason
            return gate

        yield gate_for


@pytest.fixture
def requests(pytestconfig):
    return pytestconfig.getoption("--drift-requests")


@pytest.fixture
def seed(pytestconfig):
    return pytestconfig.getoption("--drift-seed")
