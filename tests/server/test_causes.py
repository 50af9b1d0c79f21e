"""Faults that are not the server's, or not one server's, are logged under their true cause."""

import itertools
import ssl
from contextlib import ExitStack

import pytest
import trustme
from aiohttp import web

from tests.support.inprocess import soon
from tests.support.proxy import COMMAND, eventually
from tests.support.requests import CHAT, chat
from tests.support.wire import raw_post, read_reply

WITH_100_DESCRIPTORS = ["sh", "-c", 'ulimit -n 100 && exec "$@"', "sh", *COMMAND]


def test_the_start_warns_of_too_few_descriptors(start, vllm):
    few, enough = (
        start.proxy(vllm, "--max-inflight", inflight, command=WITH_100_DESCRIPTORS)
        for inflight in (19, 18)
    )
    (line,) = few.events("few_descriptors")
    assert "needs 102 file descriptors, and the limit is 100" in line["reason"]
    assert not enough.events("few_descriptors")


def test_running_out_of_descriptors_is_logged_and_not_blamed_on_the_server(start, vllm):
    async def closing(request):
        response = await vllm.handle(request)
        response.force_close()  # so that each call needs a new descriptor
        return response

    vllm.instead.update(dict.fromkeys(("/health", "/v1/models", "/tokenize", "/version"), closing))
    proxy = start.proxy(vllm, command=WITH_100_DESCRIPTORS)
    with ExitStack() as stack:
        socks = [stack.enter_context(proxy.socket()) for _ in range(120)]
        (line,) = eventually(lambda: proxy.events("out_of_descriptors"))
        assert "ulimit -n" in line["reason"]
        # A descriptor may come free for an instant, so more than one is tried.
        for sock in socks[:20]:
            sock.sendall(raw_post())
        replies = [read_reply(sock) for sock in socks[:20]]
        assert {reply.status for reply in replies} - {200} == {503}
    failed = eventually(
        lambda: [event for event in proxy.events("request") if event["status"] == 503]
    )
    assert "file descriptors" in failed[0]["reason"]
    assert not proxy.events("not_ready")


@pytest.fixture
async def privately_signed(aiohttp_raw_server, vllm, tmp_path):
    """The address of a server behind TLS, and the file of the authority that signed for it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")

    async def handle(request):
        return web.Response(status=503)

    server = await aiohttp_raw_server(handle, ssl=context)
    return f"https://127.0.0.1:{server.port}", tmp_path / "authority.pem"


async def test_a_certificate_from_a_private_authority(start, privately_signed):
    url, authority = privately_signed
    for env, cause in ({}, "SSL_CERT_FILE"), ({"SSL_CERT_FILE": str(authority)}, "answered 503"):
        proxy = start.proxy(None, "--upstream", url, env=env, ready=False)
        line, *_ = await soon(lambda proxy=proxy: proxy.events("not_ready"))
        assert cause in line["reason"]
        assert "start the server" not in line["reason"]


async def test_https_to_a_server_that_speaks_plain_http(serve, vllm):
    proxy = await serve(None, "--upstream", vllm.url.replace("http", "https"), ready=False)
    assert "start the server" not in await proxy.wait_not_ready("does not speak TLS")


async def test_replicas_that_differ_behind_one_address(serve, vllm):
    proxy = await serve(vllm)
    lengths = itertools.cycle((4096, 8192))

    async def in_turn(request):
        return web.json_response({"data": [{"id": "smol", "max_model_len": next(lengths)}]})

    vllm.instead["/v1/models"] = in_turn
    line, *_ = await soon(lambda: proxy.events("replicas_differ"))
    assert "one proxy beside each" in line["reason"]
    assert ("4096" in str(line["seen"]), "8192" in str(line["seen"])) == (True, True)

    async def failure():
        reply = await proxy.post(CHAT, chat(truncate_prompt_tokens=100))
        return reply.status == 503 and reply

    assert "replicas" in (await soon(failure)).message


async def test_one_change_is_no_sign_of_replicas(serve, start):
    vllm = start.vllm()
    proxy = await serve(vllm)
    vllm.restart(4096)
    await soon(lambda: len(proxy.events("ready")) == 2)
    assert not proxy.events("replicas_differ")
