"""Processor time for each small chat under wrk: the proxy, a bare aiohttp relay, and nginx."""

import json
import os
import re
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from admission.testing.simulator import MODEL
from bench.latency import chat
from bench.processes import Server, free_port, proxy, python
from bench.text import Writer

# Many short turns, so that a drift in the machine's speed befalls all the contenders alike.
_ROUNDS = 15
_SECONDS = 1
# More than the proxy can take in one round, so it never sees one twice.
_BODIES = 6_000
# A bill of 0 is read and then passed over, and any other fixed bill would be a mismatch.
_REPLY = json.dumps(
    {"choices": [{"message": {"content": "x" * 200}}], "usage": {"prompt_tokens": 0}}
)

_NGINX = """
daemon off; master_process off; pid {folder}/{port}.pid; error_log stderr; events {{}}
http {{
    access_log off; keepalive_requests 1000000;
    client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream behind {{ server {behind}; keepalive 64; }}
    server {{
        listen 127.0.0.1:{port};
        proxy_http_version 1.1; proxy_set_header Connection "";
        location / {{ proxy_pass http://behind; }}
        {extra}
    }}
}}
"""
_WRK = """
local requests, last = {}, 0
local headers = {["Content-Type"] = "application/json"}
function init(args)
    for body in io.lines(args[1]) do
        requests[#requests + 1] = wrk.format("POST", nil, headers, body)
    end
end
function request()
    last = last % #requests + 1
    return requests[last]
end
"""


def measure(vllm: Server, writer: Writer, rounds: int = _ROUNDS) -> dict[str, float]:
    """Median milliseconds."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        answer = f"location = /v1/chat/completions {{ return 200 '{_REPLY}'; }}"
        instant = stack.enter_context(_nginx(folder, vllm, answer))
        contenders = {
            "nginx": _nginx(folder, instant),
            "relay": python("-m", "bench.stubs", "relay", "{port}", instant.url),
            "proxy": proxy(instant.url, "--tokenizer", MODEL, "--ledger", folder / "ledger"),
        }
        for server in contenders.values():
            stack.enter_context(server)
        _share_out_cores(instant, list(contenders.values()), stack)
        costs: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds):
            bodies = (chat(writer.words(200)[:900]) for _ in range(_BODIES))
            (folder / "bodies").write_bytes(b"\n".join(bodies))
            for name, server in contenders.items():
                costs[name].append(_load(server, folder))
    return {name: statistics.median(found) for name, found in costs.items()}


def _share_out_cores(behind: Server, contenders: list[Server], stack: ExitStack) -> None:
    """The contenders get one core, and wrk and the server behind another, so that runs compare."""
    cores = sorted(os.sched_getaffinity(0))
    stack.callback(os.sched_setaffinity, 0, cores)
    for process in 0, behind.process.pid:
        os.sched_setaffinity(process, cores[:1])
    for server in contenders:
        for thread in psutil.Process(server.process.pid).threads():
            os.sched_setaffinity(thread.id, cores[-1:])


def _nginx(folder: Path, behind: Server, extra: str = "") -> Server:
    port = free_port()
    config = folder / f"{port}.conf"
    address = f"127.0.0.1:{behind.port}"
    config.write_text(_NGINX.format(folder=folder, port=port, behind=address, extra=extra))
    return Server("nginx", "-e", "stderr", "-c", config, ready="/health", port=port)


def _load(server: Server, folder: Path) -> float:
    (folder / "wrk.lua").write_text(_WRK)
    load = ["wrk", "-t1", "-c32", f"-d{_SECONDS}s", "-s", f"{folder}/wrk.lua"]
    target = [f"{server.url}/v1/chat/completions", "--", f"{folder}/bodies"]
    before, said = server.processor_seconds(), subprocess.check_output(load + target, text=True)
    requests = re.search(r"(\d+) requests in", said)
    if not requests or "Non-2xx" in said or "Socket errors" in said:
        raise RuntimeError(f"the load did not run cleanly:\n{said}")
    return (server.processor_seconds() - before) / int(requests[1]) * 1000
