import pytest

from tests.support.real import render_server


@pytest.fixture(scope="session")
def stock_vllm():
    with render_server() as server:
        yield server
