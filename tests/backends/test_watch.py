"""How the server behind is identified, and what becomes of requests in each state."""

import asyncio
import threading

import pytest
from admission.shim import reference_shim
from aiohttp import web

from admission.backends import watch
from admission.core import facts
from admission.counting import remote
from admission.testing.simulator import MODEL
from tests.standins.others import Generic
from tests.support.inprocess import soon
from tests.support.requests import CHAT, COMPLETIONS, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import words


async def hang(request):
    await asyncio.sleep(3600)


@pytest.fixture
async def stranger(aiohttp_raw_server):
    """A server that answers every path with a 200, and /tokenize with no tokens."""
    posted = []

    async def answer(request):
        posted.extend([request.path] if request.method == "POST" else [])
        return web.json_response({"tokens": []})

    server = await aiohttp_raw_server(answer)
    server.url, server.posted = f"http://127.0.0.1:{server.port}", posted
    return server


@pytest.mark.parametrize("path", [CHAT, "/api/chat", "/anything"])
async def test_until_the_server_is_identified_every_post_gets_a_503(serve, stranger, path):
    proxy = await serve(stranger, "--max-model-len", 256, ready=False)
    await proxy.wait_not_ready("behaves as none of these")
    reply = await proxy.post(path, chat())
    assert reply.outcome == (503, "not_ready")
    assert b"answers 200 on /health" in reply.body
    assert b"check --upstream" in reply.body
    assert set(stranger.posted) == {"/tokenize"}
    assert (await proxy.limits())["server"] is None
    assert (await proxy.get("/v1/models")).status == 200


@pytest.mark.parametrize("flags", [["--shadow"], ["--pass", CHAT]])
async def test_shadow_and_pass_forward_to_a_server_that_is_not_identified(serve, stranger, flags):
    proxy = await serve(stranger, *flags, ready=False)
    assert (await proxy.post(CHAT, chat())).status == 200
    assert CHAT in stranger.posted


async def test_a_tokenize_that_gives_the_same_for_any_text_is_not_trusted(serve, vllm):
    vllm.answer("/tokenize", {"count": 1, "tokens": [7], "max_model_len": 8192})
    proxy = await serve(vllm, ready=False)
    assert await proxy.wait_not_ready("pass --tokenizer")


async def test_the_kind_is_reported(serve, start, vllm):
    assert (await (await serve(vllm)).limits())["server"] == "vllm"
    assert (await (await serve(start.shim(vllm))).limits())["server"] == "shim"
    vllm.answer("/tokenize", {"detail": "Not Found"}, 404)
    generic = await serve(vllm, "--tokenizer", MODEL, "--cap", 50)
    assert (await generic.limits())["server"] == "generic"
    assert (await generic.post(CHAT, chat())).headers["X-Admission-Exact"] == "false"
    assert (await generic.post(CHAT, chat(words(50)))).status == 422
    assert (await generic.post("/v1/rerank", chat())).code == "route_not_guarded"


async def test_a_generic_servers_bill_is_tested_before_the_tokenizer_is_trusted(serve, vllm):
    vllm.answer("/tokenize", {"detail": "Not Found"}, 404)
    vllm.answer(COMPLETIONS, {"usage": {"prompt_tokens": 500}})
    proxy = await serve(vllm, "--tokenizer", MODEL, ready=False)
    assert "reported 500" in await proxy.wait_not_ready("--tokenizer does not match")
    assert (await proxy.post(CHAT, chat())).outcome == (503, "not_ready")


async def test_a_slow_health_route_costs_no_request_and_no_readiness(serve, vllm, monkeypatch):
    proxy = await serve(vllm)
    monkeypatch.setattr(watch, "PROBE_SECONDS", 0.05)
    monkeypatch.setattr(watch, "SILENCE_SECONDS", 1)
    vllm.instead["/health"] = hang
    vllm.seen.clear()
    await soon(lambda: len(vllm.received("/health")) > 6)
    assert (await proxy.get("/readyz")).status == 200
    assert (await proxy.post(CHAT, chat())).status == 200
    assert not proxy.events("not_ready")


async def test_a_server_whose_health_is_always_slow_is_found_and_found_again(
    serve, vllm, monkeypatch
):
    async def slowly(request):
        await asyncio.sleep(0.2)
        return web.Response()

    monkeypatch.setattr(watch, "PROBE_SECONDS", 0.1)
    vllm.instead["/health"] = slowly
    proxy = await serve(vllm)
    vllm.answer("/health", {}, 503)
    await proxy.wait_not_ready("answered 503")
    vllm.instead["/health"] = slowly
    assert (await (await proxy.wait_ready()).post(CHAT, chat())).status == 200


async def test_a_slow_count_does_not_put_off_the_news_that_a_server_is_silent(
    serve, vllm, monkeypatch
):
    proxy = await serve(vllm)
    monkeypatch.setattr(watch, "PROBE_SECONDS", 0.05)
    monkeypatch.setattr(watch, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(remote, "_CHECK_SECONDS", 3600)
    vllm.instead["/health"] = vllm.instead["/tokenize"] = hang
    assert await proxy.wait_not_ready("/health was silent")


async def test_a_length_that_only_the_settings_give_can_be_raised_by_a_reload(serve, vllm):
    async def admitted():
        return (await proxy.verdict(CHAT, chat(words(500))))["admit"]

    vllm.answer("/tokenize", {"detail": "Not Found"}, 404)
    vllm.answer("/v1/models", {"data": [{"id": "smol"}]})
    proxy = await serve(vllm, "--tokenizer", MODEL, "--max-model-len", 200)
    assert not await admitted()
    proxy.app.configure(proxy.app.settings.model_copy(update={"max_model_len": 4000}))
    await soon(admitted)
    assert not proxy.events("not_ready")


async def test_a_slow_shim_costs_no_decision(serve, start, vllm, monkeypatch):
    shim, asked = start.shim(vllm), []
    proxy = await serve(shim)
    monkeypatch.setattr(watch, "PROBE_SECONDS", 0.05)
    shim.handler.do_GET = lambda handler: asked.append(handler.path)
    await soon(lambda: asked)
    await soon(lambda: "/v1/models" in asked)
    assert (await proxy.post(SYSTEM_ONE, decision())).status == 200


async def test_a_silent_server_is_not_ready_but_is_still_sent_requests(serve, vllm):
    proxy = await serve(vllm, "--upstream-timeout", 0.3)
    vllm.instead["/health"] = vllm.instead["/tokenize"] = hang
    await proxy.wait_not_ready("/health was silent")
    assert (await proxy.post(COMPLETIONS, completion([1, 2]))).status == 200


def cards(*adapters):
    bases = [{"id": "smol", "max_model_len": 8192}, {"id": "short", "max_model_len": 100}]
    return {"data": [*bases, *({"id": name, "parent": parent} for name, parent in adapters)]}


async def test_each_model_has_its_own_length_and_an_adapter_its_parents(serve, vllm):
    async def admits(model, size):
        return (await proxy.verdict(COMPLETIONS, {"model": model, "prompt": [1] * size}))["admit"]

    vllm.answer("/v1/models", cards(("brief", "short")))
    proxy = await serve(vllm)
    assert [await admits(model, 100) for model in ("smol", "short", "brief")] == [
        True,
        False,
        False,
    ]
    assert await admits("brief", 99)
    vllm.answer("/v1/models", cards(("ample", "smol")))
    await soon(lambda: admits("ample", 8191))
    assert (await proxy.limits())["models"] == {"smol": 8192, "short": 100, "ample": 8192}
    assert not proxy.events("not_ready")


@pytest.mark.parametrize(("card", "status"), [({}, 503), ({"parent": "smol"}, 200)])
async def test_a_count_does_not_outlive_its_server_though_an_adapter_may_come(
    serve, vllm, card, status
):
    async def listed():
        return "other" in (await proxy.limits())["models"]

    async def slowly(request):
        del vllm.instead["/tokenize"]
        await soon(proceed.is_set)
        return await vllm.json_route(vllm.tokenize)(request)

    proxy, proceed = await serve(vllm), threading.Event()
    vllm.instead["/tokenize"] = slowly
    sending = asyncio.create_task(proxy.post(CHAT, chat()))
    await soon(lambda: not vllm.instead)
    cards = vllm.get("/v1/models").json["data"]
    vllm.answer("/v1/models", {"data": [*cards, {"id": "other"} | card]})
    await soon(listed)
    proceed.set()
    assert ((await sending).status, len(vllm.received(CHAT))) == (status, status == 200)


@pytest.fixture
def gateway(start):
    """As on LiteLLM, a call to its /health would run every model."""
    server = start.server(Generic(512))
    server.answer("/health", {"healthy_count": 1})
    return server


async def looks_at(server, times):
    server.seen.clear()
    await soon(lambda: len(server.received("/v1/models")) >= times)
    return {seen.path for seen in server.seen}


async def test_a_generic_server_is_watched_through_its_models_alone(serve, gateway, monkeypatch):
    monkeypatch.setattr(facts, "NEGATIVE_SECONDS", 0.01)
    await serve(gateway)
    assert len(gateway.received("/health")) == 1
    assert await looks_at(gateway, 4) == {"/v1/models"}


@pytest.mark.parametrize("flags", [(), ("--shim", reference_shim.__file__)])
async def test_the_health_of_a_server_that_is_not_identified_is_asked_for_once(
    serve, gateway, flags
):
    proxy = await serve(None, "--upstream", gateway.url, *flags, ready=False)
    await proxy.wait_not_ready("--")
    assert "/health" not in await looks_at(gateway, 4)


async def test_a_health_route_that_hangs_is_not_asked_again(serve, gateway, monkeypatch):
    monkeypatch.setattr(watch, "SILENCE_SECONDS", 0.5)
    gateway.instead["/health"] = hang
    await serve(gateway)
    assert len(gateway.received("/health")) == 1
