"""The time to the first token on Ollama and llama.cpp, through the proxy and directly."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import closing

from bench.latency import Contender, race
from bench.pages import Row, compared
from bench.processes import proxy
from bench.text import Writer
from tests.support import gguf

_TOKENS = 1000
_CONTEXT = 4096
_ROUNDS = 3


def measure(writer: Writer) -> Iterator[Row]:
    for name, running in (
        ("Ollama 0.24.0", gguf.ollama("0.24.0", _CONTEXT)),
        ("llama.cpp 9222", gguf.llama_cpp(9222, "--ctx-size", 2 * _CONTEXT)),
    ):
        with running as server, proxy(server.url) as front:
            contenders = {"direct": _first_token(server.port), "proxy": _first_token(front.port)}
            ms = race({key: (one, _TOKENS) for key, one in contenders.items()}, writer, _ROUNDS, 1)
        work = f"First token after {_TOKENS:,} new tokens, on {name}"
        yield compared(work, ms["proxy"] / 1000, "no proxy", ms["direct"] / 1000, "s")


def _first_token(port: int) -> Contender:
    def run(text: str) -> float:
        turns = [{"role": "user", "content": text}]
        body = json.dumps({"model": "smol", "messages": turns, "stream": True, "max_tokens": 2})
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            started = time.perf_counter()
            connection.request("POST", "/v1/chat/completions", body)
            reply = connection.getresponse()
            if not any(b'"content":"' in line or b'"finish_reason":"' in line for line in reply):
                raise RuntimeError(f"the stream answered {reply.status}, with no token")
            return time.perf_counter() - started

    return run
