"""A large batch of short texts to embed, on a vLLM that runs a model."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from bench.latency import post
from bench.pages import Row, compared
from bench.processes import Server, proxy
from bench.text import Writer

_INPUTS, _WORDS = 2048, 12
_ROUNDS = 5
_PATH = "/v1/embeddings"


def measure(url: str, writer: Writer) -> Iterator[Row]:
    vllm = Server(ready="/health", port=urlsplit(url).port or 80)  # it is running already

    def batch() -> bytes:
        return json.dumps({"input": [writer.words(_WORDS) for _ in range(_INPUTS)]}).encode()

    with tempfile.TemporaryFile() as log:
        front = proxy(vllm.url, "--log-level", "debug")
        front.log = log.fileno()
        with front:
            times = [
                [post(server, _PATH, batch()) for server in (front, vllm)] for _ in range(_ROUNDS)
            ]
        log.seek(0)
        lines = [json.loads(line) for line in log]
    calls = _calls_for_each(lines)
    through, direct = (statistics.median(column) for column in zip(*times, strict=True))
    work = f"{_INPUTS:,} short inputs to embed on vLLM, in {calls} calls"
    yield compared(work, through, "no proxy", direct, "s")


def _calls_for_each(log: list[dict[str, Any]]) -> int:
    """Give the POSTs that a request took, its own included, as the median of the rounds."""
    calls = [1]
    for line in log:
        if line["event"] == "request":
            calls.append(1)
        elif line["event"] == "call" and line["method"] == "POST":
            calls[-1] += 1
    return statistics.median_low(calls[:-1])
