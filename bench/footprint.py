"""What the proxy costs at rest, under hostile input, and over a long file."""

import gzip
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from admission.testing.simulator import MODEL
from bench.latency import chat, post, questions
from bench.pages import Row
from bench.processes import SHIM, Server, proxy
from bench.text import Writer


def at_rest(upstream: Server) -> Iterator[Row]:
    started = time.perf_counter()
    with proxy(upstream.url, "--shim", SHIM, ready="/healthz") as server:
        yield ["Time to listen, without `--tokenizer`", f"{time.perf_counter() - started:.2f} s"]
        time.sleep(3)
        yield ["Idle memory, without `--tokenizer`", f"{server.megabytes():.0f} MB"]
    with proxy(upstream.url, "--shim", SHIM, "--tokenizer", MODEL) as server:
        yield ["Idle memory, with `--tokenizer`", f"{server.megabytes():.0f} MB"]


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
            yield [
                f"Refusing {name}",
                f"{seconds:.2f} s, {server.peak_megabytes():.0f} MB at the peak",
            ]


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
    yield ["Slowest small request beside 300,000-token chats", f"{max(waits) * 1000:.0f} ms"]
