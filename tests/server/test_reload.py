"""Named clients, TLS, the log's level, and what SIGHUP changes."""

import asyncio
import http.client
import json
import signal
import ssl
import subprocess
import sys
from datetime import UTC, datetime
from unittest import mock

import psutil
import pytest
import trustme

from admission.runtime import logs
from admission.runtime.client import Client
from admission.server.reload import Reloads
from tests.support.proxy import PATIENCE, Endpoint, clean_env, eventually, free_port, run
from tests.support.requests import CHAT, COMPLETIONS, chat, completion
from tests.support.wire import IDS, Generation, raw_post, read_reply

CLIENTS = """
api-key = ["old", "new"]
cap = 50
[clients.batch]
key = "k1"
cap = 10
[clients."agent \\"7\\""]
key = "k2"
cap = "auto"
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "proxy.toml").write_text("cap = 1")
    return tmp_path / "proxy.toml"


def hang_up(proxy, event):
    before = len(proxy.events(event))
    proxy.process.send_signal(signal.SIGHUP)
    return eventually(lambda: proxy.events(event)[before:])[0]


async def test_each_named_client_has_its_key_its_cap_and_its_name(serve, vllm, config):
    async def status(key, size):
        return (await proxy.post(COMPLETIONS, completion([1] * size), {"X-Api-Key": key})).status

    config.write_text(CLIENTS)
    proxy = await serve(vllm, "--config", config)
    assert [await status(key, 11) for key in ("k1", "k2", "old", "new", "")] == [
        422,
        200,
        200,
        200,
        401,
    ]
    assert [await status(key, 51) for key in ("k2", "new")] == [200, 422]
    assert [line.get("client") for line in proxy.events("request")][:3] == [
        "batch",
        'agent "7"',
        None,
    ]
    requests = "admission_client_requests_total"
    assert await proxy.metric(requests, key="new", client="batch", verdict="refused") == 1
    assert await proxy.metric(requests, key="new", client='agent "7"', verdict="admitted") == 2
    assert all("k2" not in seen.headers.values() for seen in vllm.seen)


@pytest.mark.parametrize(
    ("key", "cap", "source"), [("k1", 10, "this client's own cap"), ("old", 50, "cap in ")]
)
async def test_a_client_is_shown_the_cap_that_holds_for_it(serve, vllm, config, key, cap, source):
    config.write_text(CLIENTS)
    proxy = await serve(vllm, "--config", config)
    limits = (await proxy.get("/admission/limits", {"X-Api-Key": key})).json["limits"]
    assert (limits["cap"]["value"], limits["total_cap"]["value"]) == (cap, cap)
    assert limits["cap"]["source"].startswith(source)


async def test_one_named_client_makes_a_key_required_and_the_flag_repeats(serve, vllm, config):
    config.write_text("[clients.one]\nkey = 'k'")
    assert (await (await serve(vllm, "--config", config)).post(CHAT, chat())).status == 401
    proxy = await serve(vllm, "--api-key", "a,b", "--api-key", "c")
    replies = [await proxy.post(CHAT, chat(), {"X-Api-Key": key}) for key in ("a,b", "c", "a")]
    assert [reply.status for reply in replies] == [200, 200, 401]


async def test_the_log_level_keeps_only_what_is_as_grave(serve, vllm):
    proxy = await serve(vllm, "--log-level", "WARNING")
    await proxy.post(CHAT, chat())
    vllm.answer("/tokenize", {}, 500)
    await proxy.post(CHAT, chat())
    await proxy.get("/healthz")
    assert [line["verdict"] for line in proxy.events("request")] == ["failed"]


async def test_the_debug_level_shows_the_proxys_own_calls_without_their_queries(vllm, capsys):
    client = Client()
    client.configure(60, None)
    async with client.session:
        for level in "info", "debug":
            logs.set_level(level)
            await client.call(vllm.url, "/absent?model=private")
    (line,) = map(json.loads, capsys.readouterr().err.splitlines())
    assert (line["event"], line["url"], line["status"]) == ("call", f"{vllm.url}/absent", 404)


def test_a_reload_never_opens_the_proxy_to_all_and_says_what_a_flag_overrides(start, vllm, config):
    def statuses():
        return [proxy.post(COMPLETIONS, IDS, {"X-Api-Key": key}).status for key in ("", "a", "b")]

    config.write_text("[clients.one]\nkey = 'a'")
    proxy = start.proxy(vllm, "--config", config, "--cap", 9)
    config.write_text("cap = 5\napi-key = 'b'")
    said = hang_up(proxy, "reloaded")
    assert (said["changed"], said["overridden"]) == (["--api-key", "clients"], ["--cap"])
    assert statuses() == [401, 401, 200]
    config.write_text("cap = 5")
    assert hang_up(proxy, "restart_needed")["settings"] == ["--api-key"]
    assert statuses() == [401, 401, 200]


def test_a_sighup_during_the_start_waits_until_it_can_be_acted_on(start, vllm, config):
    early = f"""
import os, signal
from admission import cli
from admission.commands import dispatch

read = dispatch.settings_from

def read_and_hang_up(options):
    dispatch.settings_from, settings = read, read(options)
    with open({str(config)!r}, "w") as file:
        file.write("cap = 2")
    os.kill(os.getpid(), signal.SIGHUP)
    return settings

dispatch.settings_from = read_and_hang_up
cli.main()
"""
    proxy = start.proxy(vllm, "--config", config, command=[sys.executable, "-c", early])
    assert eventually(lambda: proxy.events("reloaded"))[0]["changed"] == ["--cap"]


def test_sighup_reloads_the_file_and_drops_no_request(start, vllm, config):
    config.write_text("cap = 20")
    proxy, generation = start.proxy(vllm, "--config", config), Generation(vllm)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        eventually(generation.started.is_set)
        assert proxy.post(CHAT, chat()).status == 422

        config.write_text("cap = 40\nupstream-timeout = 99\nhost = 'localhost'")
        assert hang_up(proxy, "reloaded")["changed"] == ["--upstream-timeout", "--cap"]
        assert proxy.events("restart_needed")[0]["settings"] == ["--host"]
        assert proxy.post(CHAT, chat()).status == 200

        for bad in "cap = 5\nshadow = 'perhaps'", "cap = 5\nwarmup-prompt-lens = [1, 2]":
            config.write_text(bad)
            assert str(config) in hang_up(proxy, "reload_failed")["reason"]
            assert proxy.post(CHAT, chat()).status == 200
        generation.proceed.set()
        assert read_reply(sock).read().endswith(b"data: last\n\n")


def test_tls_is_served_and_its_certificate_reloaded(start, vllm, tmp_path):
    def issue():
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        issued.private_key_pem.write_to_path(tmp_path / "key.pem")
        authority.configure_trust(trusting := ssl.create_default_context())
        return trusting

    def status(trusting):
        proxy.connect = lambda: http.client.HTTPSConnection(
            "127.0.0.1", proxy.port, context=trusting
        )
        return proxy.wait_ready().post(CHAT, chat(stream=True)).status

    files = ("--ssl-certfile", tmp_path / "cert.pem", "--ssl-keyfile", tmp_path / "key.pem")
    first, proxy = issue(), start.proxy(vllm, *files, ready=False)
    assert status(first) == 200
    second = issue()
    assert hang_up(proxy, "reloaded")["certificate"] == str(tmp_path / "cert.pem")
    assert status(second) == 200
    with pytest.raises(ssl.SSLCertVerificationError):
        status(first)
    (tmp_path / "key.pem").write_text("half written")
    hang_up(proxy, "reload_failed")
    assert status(second) == 200


def test_a_log_that_nobody_reads_costs_lines_and_no_request(vllm):
    def is_ready():
        try:
            return proxy.get("/readyz").status == 200
        except ConnectionError:
            return False

    proxy = Endpoint(f"http://127.0.0.1:{free_port()}")
    smaller = (
        "import admission.runtime.logs as logs, admission.cli as cli; logs.sink.waiting.maxsize = 9"
    )
    command = [sys.executable, "-c", f"{smaller}; cli.main()", "--port", str(proxy.port)]
    with subprocess.Popen(
        [*command, "--upstream", vllm.url], stderr=subprocess.PIPE, pipesize=4096, env=clean_env()
    ) as process:
        try:
            eventually(is_ready)
            assert {proxy.post(COMPLETIONS, IDS).status for _ in range(60)} == {200}
            assert proxy.metric("admission_log_lines_dropped_total") > 20
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    "text", ["", "# half saved", f"cap = {'9' * 5000}", f"cap = 0x{'f' * 5000}"], ids=range(4)
)
def test_a_file_that_is_empty_or_absurd_changes_nothing(start, vllm, config, text):
    proxy = start.proxy(vllm, "--config", config)
    config.write_text(text)
    assert hang_up(proxy, "reload_failed")
    assert proxy.get("/admission/limits").json["limits"]["cap"]["value"] == 1


def test_a_reload_that_fails_changes_nothing_and_leaks_nothing(start, vllm, config, tmp_path):
    config.write_text(f"cap = 1\nledger = '{tmp_path}/first'")
    proxy = start.proxy(vllm, "--config", config)
    for number, fault in enumerate(["/absent/ledger'", "'\nwarmup-new-tokens = [1, 2]"] * 2):
        config.write_text(f"cap = 2\nledger = '{tmp_path}/{number}{fault}")
        hang_up(proxy, "reload_failed")
    assert proxy.get("/admission/limits").json["limits"]["cap"]["value"] == 1
    held = [one.path for one in psutil.Process(proxy.process.pid).open_files()]
    assert [path for path in held if path.startswith(str(tmp_path))] == [f"{tmp_path}/first"]


def test_an_expired_certificate_replaces_no_good_one_and_fails_the_doctor(start, vllm, tmp_path):
    issue, path = trustme.CA().issue_cert, tmp_path / "both.pem"
    issue("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    proxy = start.proxy(vllm, "--ssl-certfile", path, ready=False)
    assert "is in date" in run("doctor", *vllm.flags, "--ssl-certfile", path).stdout
    expired = issue("127.0.0.1", not_after=datetime(2020, 1, 1, tzinfo=UTC))
    expired.private_key_and_cert_chain_pem.write_to_path(path)
    assert "has expired" in hang_up(proxy, "reload_failed")["reason"]
    assert run("doctor", *vllm.flags, "--ssl-certfile", path).returncode == 1


def test_a_sighup_while_the_libraries_load_does_not_end_the_process(start, vllm):
    early = """
import os, signal, sys
sys.addaudithook(
    lambda event, given: event == "import" and given[0] == "pydantic" and os.kill(os.getpid(), 1)
)
from admission.cli import main
main()
"""
    proxy = start.proxy(vllm, command=[sys.executable, "-c", early])
    assert eventually(lambda: proxy.events("reloaded"))


def test_a_request_that_the_drain_cuts_is_not_logged_as_the_clients_doing(start, vllm):
    proxy, generation = start.proxy(vllm, "--drain-timeout", 0), Generation(vllm)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        eventually(generation.started.is_set)
        proxy.process.terminate()
        proxy.process.wait()
    (line,) = proxy.events("request")
    assert ("--drain-timeout" in line["reason"], "client_left" in line) == (True, False)


async def test_signals_that_arrive_together_are_one_reload(proxy):
    reloads = Reloads(proxy.app, lambda: proxy.app.settings)
    with mock.patch.object(proxy.gate.watch, "forget") as forget:
        for expected in 1, 2:
            for _ in range(50):
                reloads.ask()
            await asyncio.sleep(0.3)
            assert forget.call_count == expected
