import http.client
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.proxy import PATIENCE, eventually, run
from tests.support.requests import COMPLETIONS
from tests.support.wire import IDS, Generation, raw_post, read_reply


@pytest.mark.parametrize("stream", [True, False])
def test_sigterm_fails_readiness_and_lets_requests_finish(start, vllm, stream):
    proxy, generation = start.proxy(vllm), Generation(vllm, stream=stream)
    with proxy.socket() as sock, proxy.socket() as uploading:
        sock.sendall(raw_post())
        uploading.sendall(raw_post()[:-5])
        eventually(lambda: proxy.metric("admission_requests_in_progress") == 2)
        proxy.process.terminate()
        proxy.wait_not_ready("shutting down")
        late = proxy.post(COMPLETIONS, IDS)
        assert (late.outcome, late.headers["Connection"]) == ((503, "not_ready"), "close")
        uploading.sendall(raw_post()[-5:])
        generation.proceed.set()
        for client in sock, uploading:
            assert read_reply(client).read().endswith(b"data: last\n\n")
        assert proxy.process.wait(PATIENCE) == 0


def test_an_idle_connection_does_not_hold_up_the_exit(start, vllm):
    proxy = start.proxy(vllm, "--drain-timeout", 3600)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        read_reply(sock).read()
        proxy.process.terminate()
        assert proxy.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(("timeout", "signals"), [(0.2, 1), (3600, 2)])
def test_the_deadline_or_a_second_signal_cuts_what_is_left(start, vllm, timeout, signals):
    proxy, generation = start.proxy(vllm, "--drain-timeout", timeout), Generation(vllm)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        reply = read_reply(sock)
        for _ in range(signals):
            proxy.process.send_signal(signal.SIGINT)
            eventually(lambda: proxy.events("draining"))
        assert proxy.process.wait(PATIENCE) == 0
        with pytest.raises(http.client.IncompleteRead):
            reply.read()
    eventually(generation.abandoned.is_set)
    assert proxy.events("stopped")[0]["requests_cut"] == 1


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_ready_while_vllm_is_still_loading(start, tmp_path, abstract):
    if abstract and sys.platform != "linux":
        pytest.skip("abstract sockets are Linux's")
    name = f"admission-proxy-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0" + name if abstract else str(tmp_path / "n"))
        systemd.settimeout(PATIENCE)
        address = "@" + name if abstract else str(tmp_path / "n")
        proxy = start.proxy(start.vllm(start=False), ready=False, env={"NOTIFY_SOCKET": address})
        assert systemd.recv(100) == b"READY=1"
        proxy.process.terminate()
        assert systemd.recv(100) == b"STOPPING=1"


def test_a_port_in_use_is_a_bad_setting(vllm):
    done = run("--port", vllm.port, "--upstream", vllm.url)
    assert done.returncode == 2
    assert done.stderr.startswith("admission-proxy: --host and --port: cannot listen")


def test_serving_imports_nothing_that_only_a_tokenizer_or_a_command_needs():
    probe = "import sys, admission.cli, admission.server.lifecycle; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert "aiohttp" in loaded
    assert not {"transformers", "tokenizers", "fastokens", "jinja2", "rich"} & set(loaded)
