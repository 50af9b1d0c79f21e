"""How much of its work Ollama does twice behind the proxy."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from bench.pages import Row, compared
from bench.processes import proxy
from bench.text import Writer
from tests.support import gguf, tinymodels
from tests.support.proxy import Endpoint

Post = Callable[..., None]

_INPUTS, _INPUT_WORDS, _EMBEDDING_ROUNDS = 300, 12, 5
_TURNS, _TURN_TOKENS = 4, 150
# This makes the tiny gemma3 as slow as a model of 75 million weights.
_INNER = 1 << 17
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def measure(writer: Writer) -> Iterator[Row]:
    works: list[tuple[str, str, Callable[[Post, Writer], None]]] = [
        (f"{_INPUTS} short inputs to embed", "minilm", _embed),
        ("Two growing chats", "smol", partial(_chat, (2048, 2048))),
        ("Two growing chats with different `num_ctx`", "smol", partial(_chat, (1536, 1024))),
        ("One growing chat on gemma3", "large-gemma3", partial(_chat, (2048,))),
    ]
    gguf.convert("minilm", _EMBEDDER)
    for version in gguf.OLLAMAS:
        with gguf.ollama(version, 2048) as server, proxy(server.url) as front:
            gemma3 = gguf.tiny(tinymodels.write_gemma3, _INNER)
            gguf.create(server, "large-gemma3", gemma3, template=gguf.AS_GEMMA3)
            for name, model, work in works:
                rounds = _EMBEDDING_ROUNDS if work is _embed else 1
                seconds: dict[Any, list[float]] = {server: [], Endpoint(front.url): []}
                loads = dict.fromkeys(seconds, 0)
                for asked in [*seconds] * rounds:
                    _post(server, model, "/api/embed" if work is _embed else "/api/chat")
                    started, before = time.perf_counter(), gguf.loads(server)
                    work(partial(_post, asked, model), writer)
                    seconds[asked].append(time.perf_counter() - started)
                    loads[asked] += gguf.loads(server) - before
                direct_loads, loads_through_the_proxy = loads.values()
                if loads_through_the_proxy > direct_loads:
                    raise RuntimeError(f"{name}: the proxy made Ollama load the model more often")
                direct, through = map(statistics.median, seconds.values())
                yield compared(f"{name}, on Ollama {version}", through, "no proxy", direct, "s")


def _post(server: Any, model: str, path: str, **body: object) -> None:
    """With no body, it only loads the model."""
    if (reply := server.post(path, {"model": model, **body})).status != 200:
        raise RuntimeError(f"{path} answered {reply.status}")


def _embed(post: Post, writer: Writer) -> None:
    post("/api/embed", input=[writer.words(_INPUT_WORDS) for _ in range(_INPUTS)])


def _chat(lengths: tuple[int, ...], post: Post, writer: Writer) -> None:
    def chat(length: int, texts: list[str]) -> None:
        turns: list[object] = []
        for text in texts:
            turns.append({"role": "user", "content": text})
            options = {"num_predict": 4, "num_ctx": length}
            post("/api/chat", messages=turns, options=options, stream=False)
            turns.append({"role": "assistant", "content": "Go on."})

    with ThreadPoolExecutor(len(lengths)) as clients:
        texts = [[writer.tokens(_TURN_TOKENS) for _ in range(_TURNS)] for _ in lengths]
        list(clients.map(chat, lengths, texts))
