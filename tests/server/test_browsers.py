"""What a web page, and an nginx in front, need from the proxy."""

import pytest
from aiohttp import web

from tests.support.requests import CHAT, chat
from tests.support.servers import words

ALLOWED, GRANT = "https://app.example", "Access-Control-Allow-Origin"


@pytest.fixture
async def proxy(serve, start, vllm):
    async def preflight(request):
        page = request.headers["Origin"]
        return web.Response(headers={GRANT: page}) if page == ALLOWED else web.Response(status=400)

    vllm.instead[CHAT] = preflight
    return await serve(start.shim(vllm), "--api-key", "k", "--cap", 50)


async def test_a_preflight_needs_no_key_and_reaches_the_server_that_the_request_would(proxy):
    asking = {"Origin": ALLOWED, "Access-Control-Request-Method": "POST"}
    reply = await proxy.send("OPTIONS", CHAT, None, asking)
    assert (reply.status, reply.headers[GRANT]) == (200, ALLOWED)
    assert (await proxy.send("OPTIONS", CHAT, b"body", asking)).status == 401
    assert (await proxy.send("OPTIONS", CHAT, None, {"Origin": ALLOWED})).status == 401


@pytest.mark.parametrize(("key", "status"), [("k", 422), ("wrong", 401)])
async def test_a_refusal_is_readable_by_just_the_pages_that_the_server_allows(proxy, key, status):
    replies = [
        await proxy.post(CHAT, chat(words(50)), {"Origin": page, "X-Api-Key": key})
        for page in (ALLOWED, "https://other.example")
    ]
    assert [(one.status, one.headers[GRANT]) for one in replies] == [
        (status, ALLOWED),
        (status, None),
    ]
    assert "X-Admission-Code" in replies[0].headers["Access-Control-Expose-Headers"]


async def test_only_a_stream_tells_nginx_not_to_buffer(serve, vllm):
    proxy = await serve(vllm)
    replies = [await proxy.post(CHAT, chat(stream=stream)) for stream in (True, False)]
    assert [reply.headers["X-Accel-Buffering"] for reply in replies] == ["no", None]
