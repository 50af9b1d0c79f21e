"""What the proxy costs at rest, under hostile input, and over a long file."""

import gzip
import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from admission.testing.simulator import MODEL
from bench.latency import chat, post, questions
from bench.processes import ROOT, SHIM, Server, proxy
from bench.text import Writer

Row = tuple[str, str]
_LEDGER_REQUESTS = 1_000_000


def at_rest(upstream: Server) -> Iterator[Row]:
    started = time.perf_counter()
    with proxy(upstream.url, "--shim", SHIM, ready="/healthz") as server:
        yield "Time to listen, without `--tokenizer`", f"{time.perf_counter() - started:.2f} s"
        time.sleep(3)
        yield "Idle memory, without `--tokenizer`", f"{server.megabytes():.0f} MB"
    with proxy(upstream.url, "--shim", SHIM, "--tokenizer", MODEL) as server:
        yield "Idle memory, with `--tokenizer`", f"{server.megabytes():.0f} MB"


def hostile(upstream: Server, writer: Writer) -> Iterator[Row]:
    def decision(state: object, count: int = 8) -> bytes:
        return json.dumps({"state": state, "questions": questions(count)}).encode()

    cases: dict[str, tuple[bytes, int, dict[str, str]]] = {
        "a 40 MB record": (decision((writer.words(200_000) * 40)[:40_000_000]), 422, {}),
        "a gzip that inflates to 1 GB": (
            gzip.compress(b" " * 10**9),
            413,
            {"Content-Encoding": "gzip"},
        ),
        "a 40 MB record of numbers": (decision([0.5] * 8_000_000), 422, {}),
        "50,000 nested arrays": (b'{"state":' + b"[" * 50_000 + b"]" * 50_000 + b"}", 422, {}),
        "50,000 questions": (decision("", 50_000), 422, {}),
    }
    for name, (payload, status, headers) in cases.items():
        with proxy(upstream.url, "--shim", SHIM) as server:
            seconds = post(server, "/v1/systemone", payload, status, **headers)
            yield (
                f"Refusing {name}",
                f"{seconds:.2f} s, {server.peak_megabytes():.0f} MB at the peak",
            )


def stall(server: Server, writer: Writer) -> Iterator[Row]:
    """How long other requests wait while long texts are counted in-process."""
    long_chats = [chat(writer.tokens(300_000)) for _ in range(5)]
    waits = []
    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(
            lambda: [post(server, "/v1/chat/completions", one) for one in long_chats]
        )
        while not counting.done():
            waits.append(post(server, "/v1/chat/completions", chat("Hi")))
        counting.result()
    yield "Slowest small request beside 300,000-token chats", f"{max(waits) * 1000:.0f} ms"


def long_file(vllm: Server, writer: Writer) -> Iterator[Row]:
    for lines in 1_000, 100_000:
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(chat(writer.words(150)) + b"\n" for _ in range(lines))
            file.flush()
            flags = ["--upstream", vllm.url, "--tokenizer", MODEL, "--json"]
            used = _cost("check", file.name, *flags)
        yield f"`check --tokenizer` on {lines:,} chats of 1 kB", used


def long_ledger() -> Iterator[Row]:
    """The lines of one real request, repeated with other numbers and fingerprints."""
    sample = (ROOT / "tests/data/ledger-v1.jsonl").read_bytes().splitlines()
    _, run, request, result = map(json.loads, sample[:4])
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(run), file=file)
        for number in range(1, _LEDGER_REQUESTS + 1):
            own = {"n": number, "prompts": [secrets.token_hex(16)], "tokens": [number % 9000 + 1]}
            print(
                json.dumps(request | own), json.dumps(result | {"n": number}), sep="\n", file=file
            )
        file.flush()
        yield f"`report` on a ledger of {_LEDGER_REQUESTS:,} requests", _cost("report", file.name)


def _cost(*arguments: str) -> str:
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "admission", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{arguments[0]} exited {process.returncode}")
    return f"{time.perf_counter() - started:.0f} s, {peak / 1e6:.0f} MB at the peak"
