"""Nobody manages the server by accident, and nobody borrows the proxy's key."""

import pytest

from tests.standins.llamacpp import LlamaCpp
from tests.standins.ollama import Ollama
from tests.standins.others import KServe, Sglang
from tests.standins.vllm import Vllm

CONFIG = """
upstream-api-key = "the-servers"
api-key = "operator"
[clients.app]
key = "app"
[clients.ops]
key = "ops"
admin = true
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "proxy.toml").write_text(CONFIG)
    return "--config", tmp_path / "proxy.toml"


@pytest.mark.parametrize(
    ("make", "method", "path"),
    [
        (Vllm, "POST", "/scale_elastic_ep"),
        (Vllm, "POST", "/pre/v1/load_lora_adapter"),
        (Vllm, "DELETE", "/adapters/mine"),
        (Ollama, "DELETE", "/api/delete"),
        (Ollama, "POST", "/api/pull"),
        (Ollama, "POST", "/api/blobs/sha256:00"),
        (LlamaCpp, "POST", "/slots/0"),
        (LlamaCpp, "POST", "/lora-adapters"),
        (Sglang, "GET", "/flush_cache"),
        (Sglang, "PUT", "/set_internal_state"),
        (KServe, "POST", "/v2/repository/models/smol/unload"),
    ],
)
async def test_a_named_client_changes_the_server_only_as_an_admin(
    serve, start, config, make, method, path
):
    server = start.server(make(512))
    server.answer(path, {})
    proxy = await serve(server, *config)
    refused = await proxy.send(method, path, b"{}", {"X-Api-Key": "app"})
    assert (refused.outcome, server.received(path)) == ((403, "admin_required"), [])
    for key in "ops", "operator":
        assert (await proxy.send(method, path, b"{}", {"X-Api-Key": key})).status == 200


@pytest.mark.parametrize(
    ("make", "method", "path"),
    [
        (Vllm, "POST", "/detokenize"),
        (Vllm, "POST", "/v1/chat/completions/render"),
        (Vllm, "DELETE", "/v1/responses/resp_1"),
        (Ollama, "POST", "/api/show"),
        (LlamaCpp, "GET", "/lora-adapters"),
    ],
)
async def test_a_route_that_only_reads_stays_open(serve, start, config, make, method, path):
    server = start.server(make(512))
    server.answer(path, {})
    proxy = await serve(server, *config)
    assert (await proxy.send(method, path, b"{}", {"X-Api-Key": "app"})).status == 200


@pytest.mark.parametrize("flags", [("--shadow",), ("--pass", "/sleep")])
async def test_no_flag_makes_an_admin(serve, vllm, config, flags):
    proxy = await serve(vllm, *config, *flags)
    assert (await proxy.post("/sleep", {}, {"X-Api-Key": "app"})).code == "admin_required"


async def test_a_request_that_needs_no_key_is_not_lent_the_servers(serve, vllm, config):
    await (await serve(vllm, *config)).get("/health?from=a-stranger")
    (seen,) = [seen for seen in vllm.seen if "stranger" in seen.target]
    assert "Authorization" not in seen.headers


async def test_the_metrics_name_clients_only_to_a_caller_with_a_key(serve, vllm, config):
    proxy = await serve(vllm, *config)
    await proxy.get("/v1/models", {"X-Api-Key": "app"})
    for key, is_named in ("", False), ("wrong", False), ("operator", True):
        page = (await proxy.get("/metrics", {"X-Api-Key": key})).body
        assert (b"admission_ready 1" in page, b'client="app"' in page) == (True, is_named)
