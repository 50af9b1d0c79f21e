"""Keys, shadow mode, logs, metrics and the proxy's own routes."""

import json
import os
import pty
import signal
import subprocess

import pytest
from aiohttp import web

from tests.standins.ollama import Ollama
from tests.support.inprocess import soon
from tests.support.proxy import COMMAND, Endpoint, clean_env, eventually, free_port
from tests.support.requests import CHAT, COMPLETIONS, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import words
from tests.support.wire import raw_post, read_reply

KEY, UPSTREAM_KEY = "sk-front-7f3a", "sk-back-91cd"
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def keyed(shared, shared_vllm):
    return shared.proxy(shared_vllm, "--api-key", KEY, "--upstream-api-key", UPSTREAM_KEY)


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", CHAT),
        ("POST", "/tokenize"),
        ("POST", "/health"),
        ("POST", "/metrics"),
        ("POST", f"/admission/check{CHAT}"),
        ("GET", "/admission/limits"),
        ("GET", "/upstream/metrics"),
        ("GET", "/v1/models"),
        ("GET", "/health/../v1/models"),
    ],
)
@pytest.mark.parametrize("headers", [{}, {"Authorization": KEY}, {"x-api-key": KEY + "\xe9"}])
def test_the_key_guards_every_route(keyed, method, path, headers):
    assert keyed.send(method, path, None, headers).outcome == (401, "unauthorized")


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/health", "/metrics"])
def test_the_probes_need_no_key(keyed, path):
    assert keyed.get(path).status == 200


def test_a_probe_cannot_bring_a_body_in_without_the_key(keyed):
    assert keyed.send("GET", "/health", b"filler").status == 401


async def test_check_does_not_admit_a_mistyped_route(proxy):
    assert (await proxy.post("/admission/check/v1/chat/completion", chat())).outcome == (
        404,
        "not_found",
    )


def test_the_key_is_checked_before_the_body_is_read(keyed):
    with keyed.socket() as sock:
        sock.sendall(raw_post()[:-5])
        assert read_reply(sock).status == 401


@pytest.mark.parametrize("headers", [{"Authorization": f"bearer {KEY}"}, {"x-api-key": KEY}])
def test_the_server_sees_its_own_key_and_never_the_proxys(keyed, vllm, headers):
    assert keyed.post(CHAT, chat(), headers).status == 200
    for seen in *vllm.received("/tokenize"), *vllm.received(CHAT):
        assert seen.headers["Authorization"] == f"Bearer {UPSTREAM_KEY}"
        assert KEY not in str(seen.headers)


async def test_without_a_key_of_its_own_the_proxy_counts_with_the_clients(proxy, vllm):
    async def guarded(request):
        known = request.headers.get("Authorization") == BEARER["Authorization"]
        return web.json_response(
            {"input_tokens": 31} if known else {"error": "Unauthorized"},
            status=200 if known else 401,
        )

    vllm.instead["/v1/messages/count_tokens"] = guarded
    assert (await proxy.post("/v1/messages", chat(max_tokens=1), BEARER)).status == 200
    assert (await proxy.post("/v1/messages", chat(max_tokens=1))).status == 401


def test_no_key_and_no_prompt_is_ever_shown(keyed, vllm):
    replies = [
        keyed.post(f"{CHAT}?key={KEY}", chat("SECRET TEXT"), BEARER),
        keyed.post(CHAT, chat("SECRET " * 9000), BEARER),
        keyed.post(CHAT, b'{"SECRET', BEARER),
        keyed.post(CHAT, chat(), {"Authorization": f"Bearer {KEY}x"}),
        keyed.get("/admission/limits", BEARER),
        keyed.get("/metrics"),
    ]
    keyed.post(CHAT, chat(logits_processors=["SECRET"], model="SECRET"), BEARER)
    with keyed.socket() as sock:
        sock.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {KEY}\r\n\r\n".encode())
        assert read_reply(sock).status == 400
    eventually(lambda: keyed.events("library"))
    for text in keyed.log_text(), *(reply.body.decode() for reply in replies):
        assert not [secret for secret in (KEY, UPSTREAM_KEY, "SECRET") if secret in text]


async def test_shadow_judges_and_measures_but_changes_nothing(serve, start, vllm):
    shim = start.shim(vllm)
    proxy = await serve(shim, "--shadow", "--default-max-tokens", 5)
    assert "promises are off" in proxy.events("shadow")[0]["note"]
    for request in decision(), decision(words(400)):
        assert (await proxy.post(SYSTEM_ONE, request)).body == shim.post(SYSTEM_ONE, request).body
    reply = await proxy.post(CHAT, chat())
    assert (reply.total, reply.headers["X-Admission-Max-Tokens"]) == (31, None)
    assert vllm.received(CHAT)[0].json == chat()
    vllm.answer("/score", {})
    assert (await proxy.post("/score", {})).status == 200
    assert reply.headers["X-Admission-Shadow-Code"] is None
    for code in "context_length_exceeded", "route_not_guarded":
        assert await proxy.metric("admission_requests_total", verdict="shadowed", code=code) == 1


async def test_a_reply_that_shadow_would_have_refused_says_so(serve, vllm):
    reply = await (await serve(vllm, "--shadow", "--cap", 5)).post(CHAT, chat())
    assert reply.outcome == (200, None)
    assert reply.headers["X-Admission-Shadow-Code"] == "context_length_exceeded"


async def test_shadow_forwards_what_it_cannot_count(serve, vllm):
    vllm.answer("/tokenize", {}, 500)
    assert (await (await serve(vllm, "--shadow", ready=False)).post(CHAT, chat())).status == 200


async def test_each_request_leaves_one_log_line_and_its_marks(serve, vllm):
    proxy = await serve(
        vllm, "--cap", 50, "--default-max-tokens", 7, "--excess-max-tokens", "clamp"
    )
    filled = await proxy.post(CHAT, chat(), {"X-Request-Id": "run-7"})
    refused = await proxy.post(COMPLETIONS, completion(words(60)), {"X-Request-Id": '\xe9 "odd"'})
    await proxy.post(CHAT, chat(max_tokens=9000))
    for number in range(3):
        await proxy.post(f"/made/up/{number}/render", {})

    lines = await soon(lambda: len(found := proxy.events("request")) == 6 and found)
    assert (
        lines[0].items()
        >= {
            "id": "run-7",
            "route": CHAT,
            "status": 200,
            "verdict": "admitted",
            "prompt_tokens": 31,
            "max_tokens": 7,
        }.items()
    )
    assert (lines[1]["verdict"], lines[1]["code"], lines[1]["limit"]) == (
        "refused",
        refused.code,
        50,
    )
    assert filled.headers["X-Request-Id"] == "run-7"
    assert refused.headers["X-Request-Id"] == lines[1]["id"]
    assert lines[1]["id"].isalnum()

    assert await proxy.metric("admission_requests_total", route=CHAT, verdict="admitted") == 2
    assert await proxy.metric("admission_requests_total", code="context_length_exceeded") == 1
    assert await proxy.metric("admission_prompt_tokens_sum") == 31 + 60 + 31
    assert await proxy.metric("admission_count_seconds_count") == 3
    assert await proxy.metric("admission_upstream_seconds_count", route=CHAT) == 2
    assert await proxy.metric("admission_output_limits_total", action="filled") == 1
    assert await proxy.metric("admission_output_limits_total", action="clamped") == 1
    assert await proxy.metric("admission_uncounted_posts_total", route="other") == 3
    assert b"made/up" not in (await proxy.get("/metrics")).body


def test_a_terminal_gets_plain_lines(vllm):
    screen, terminal = pty.openpty()
    port = free_port()
    flags = ["--port", str(port), "--upstream", vllm.url, "--cap", "9500"]
    with (
        subprocess.Popen([*COMMAND, *flags], stderr=terminal, env=clean_env()) as process,
        os.fdopen(screen) as lines,
    ):
        try:
            proxy = Endpoint(f"http://127.0.0.1:{port}")
            assert f"is listening, in front of {vllm.url}." in lines.readline()
            assert f"base URL {proxy.url}/v1, and any others {proxy.url}." in lines.readline()
            assert f"Found vLLM at {vllm.url}, serving smol." in lines.readline()
            assert "length of 8,192 tokens; at most 9,500 tokens in a prompt" in lines.readline()
            proxy.post(CHAT, chat())
            assert "  smol  31 of 8,192 tokens  admitted  " in lines.readline()
            proxy.post(CHAT, chat("a " * 9000))
            assert "  smol  9,031 of 8,192 tokens  refused  " in lines.readline()
            said = lines.readline().strip()
            assert (said[:5], "--max-model-len 12288" in said) == ("\x1b[31m", True)
            proxy.get("/SECRET")
            said = "GET request  had no prompt to count; the server answered with error 404"
            assert said in lines.readline()
            proxy.post(CHAT, chat(model="SECRET"))
            assert f"  POST {CHAT}  refused  " in lines.readline()
            assert "The server has no model of the name" in lines.readline()
            process.send_signal(signal.SIGHUP)
            assert lines.readline().endswith("  Reloaded (changed: none)\n")
        finally:
            process.kill()
            os.close(terminal)


def test_a_misspelt_variable_is_named_in_the_log(start, vllm):
    proxy = start.proxy(vllm, env={"ADMIT_APIKEY": KEY, "ADMIT_CAP": "9"})
    assert proxy.events("unknown_variables")[0]["ignored"] == ["ADMIT_APIKEY"]
    assert KEY not in proxy.log_text()


async def test_limits_say_where_each_came_from(serve, start, vllm, tmp_path):
    config = tmp_path / "proxy.toml"
    config.write_text("max-inflight = 9")
    env = {"ADMIT_TOTAL_CAP": "700", "VLLM_SPYRE_USE_CB": "1"}
    proxy = await serve(start.shim(vllm), "--cap", 600, "--config", config, env=env)
    found = (await proxy.get("/admission/limits")).json
    assert found["ready"]
    assert {name: tuple(limit.values()) for name, limit in found["limits"].items()}.items() >= {
        "cap": (600, "--cap"),
        "total_cap": (700, "ADMIT_TOTAL_CAP"),
        "max_inflight": (9, f"max-inflight in {config}"),
        "max_body_bytes": (64 << 20, "default"),
        "max_model_len": (8192, "vLLM"),
        "block_size": (64, "VLLM_SPYRE_USE_CB"),
        "warmup_shapes": (None, None),
        "shim_record_tokens": (300, "the shim's /health"),
    }.items()


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (CHAT, chat(), (True, 31, 31, 7, True, None)),
        (
            COMPLETIONS,
            completion([words(60), "a"]),
            (False, 60, 61, None, True, "context_length_exceeded"),
        ),
        (CHAT, b"{", (False, None, None, None, None, "invalid_request")),
        ("/score", {}, (False, None, None, None, None, "route_not_guarded")),
    ],
)
async def test_check_gives_the_verdict_and_runs_nothing(serve, vllm, path, body, expected):
    proxy = await serve(vllm, "--cap", 50, "--default-max-tokens", 7)
    reply = await proxy.post(f"/admission/check{path}", body)
    keys = ("admit", "prompt_tokens", "total_tokens", "max_tokens", "exact", "code")
    assert (reply.status, *map(json.loads(reply.body).get, keys)) == (200, *expected)
    assert not vllm.received(path)
    assert await proxy.metric("admission_requests_total", verdict="checked") == 1


async def test_the_log_names_the_caller_and_the_model_if_the_server_lists_it(serve, vllm):
    proxy = await serve(vllm)
    for model in "smol", "made-up":
        await proxy.post(CHAT, chat(model=model))
    lines = await soon(lambda: len(found := proxy.events("request")) == 2 and found)
    assert [(line["address"], line.get("model")) for line in lines] == [
        ("127.0.0.1", "smol"),
        ("127.0.0.1", None),
    ]
    assert await proxy.metric("admission_requests_total", model="smol", verdict="admitted") == 1
    assert await proxy.metric("admission_requests_total", model="", verdict="refused") == 1
    assert b"made-up" not in (await proxy.get("/metrics")).body


async def test_answers_that_stop_at_the_proxys_limit_are_counted(serve, start):
    proxy = await serve(start.server(Ollama(512)))
    for limit in {}, {"max_tokens": 5}:
        assert (await proxy.post(CHAT, chat(**limit))).status == 200
    await soon(lambda: len(proxy.events("request")) == 2)
    assert await proxy.metric("admission_output_cuts_total", model="smol:latest") == 1
