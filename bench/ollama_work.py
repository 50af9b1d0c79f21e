"""How much of its work Ollama does twice behind the proxy."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from bench.pages import verdict
from bench.processes import proxy
from bench.text import Writer
from tests.support import gguf
from tests.support.proxy import Endpoint

_CHUNKS, _CHUNK_TOKENS = 200, 25
_TURNS, _TURN_TOKENS = 4, 150


def measure(writer: Writer) -> Iterator[list[str]]:
    works: list[tuple[str, Callable[[Any, Writer], None], float]] = [
        (f"Embedding {_CHUNKS} chunks", _embed, 1.15),
        ("Two clients with growing chats", _chat_together, 1.25),
    ]
    with gguf.ollama(gguf.OLLAMAS[-1], 2048) as server, proxy(server.url) as front:
        _post(server, "/api/embed", input="Load it.")
        for name, work, target in works:
            seconds = []
            for target_server in server, Endpoint(front.url):
                started = time.perf_counter()
                work(target_server, writer)
                seconds.append(time.perf_counter() - started)
            direct, ours = seconds
            yield [
                f"{name}, on Ollama {gguf.OLLAMAS[-1]}",
                f"{ours:.1f} s",
                f"with no proxy: {direct:.1f} s",
                f"{ours / direct:.2f}x",
                verdict(f"at most {target}x", ours / direct <= target),
            ]


def _post(server: Any, path: str, **body: object) -> None:
    if (reply := server.post(path, {"model": "smol", **body})).status != 200:
        raise RuntimeError(f"{path} answered {reply.status}")


def _embed(server: Any, writer: Writer) -> None:
    _post(server, "/api/embed", input=[writer.tokens(_CHUNK_TOKENS) for _ in range(_CHUNKS)])


def _chat_together(server: Any, writer: Writer) -> None:
    def chat(texts: list[str]) -> None:
        turns: list[object] = []
        for text in texts:
            turns.append({"role": "user", "content": text})
            say(messages=turns, options={"num_predict": 4})
            turns.append({"role": "assistant", "content": "Go on."})

    say = partial(_post, server, "/api/chat", stream=False)
    with ThreadPoolExecutor(2) as clients:
        texts = [[writer.tokens(_TURN_TOKENS) for _ in range(_TURNS)] for _ in range(2)]
        list(clients.map(chat, texts))
