"""An agent's history that grows by a turn each time, so that no skeleton comes twice."""

import http.client
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

import fastokens

from admission.counting.local import load_pretrained
from admission.testing.simulator import MODEL
from bench.latency import post
from bench.pages import Row, compared
from bench.processes import Server, proxy
from bench.text import Writer
from tests.support import agents

_CHAT = "/v1/chat/completions"
_AGENTS = {
    _CHAT: agents.openai_agent,
    "/v1/responses": lambda results: agents.codex(results=results),
    "/v1/messages": agents.claude_code,
}
# With the calls and their framing, the history comes to about 96,000 tokens.
_TURNS, _TURN_TOKENS = 100, 940
_TIMED_TURNS = 15
# SmolLM2's template prints neither.
_FLAGS = ("--allow-unread", "tools,tool_calls")


def history(path: str, results: list[str]) -> bytes:
    return json.dumps(_AGENTS[path](results) | {"model": MODEL}).encode()


def measure(vllm: Server, instant: Server, writer: Writer) -> Iterator[Row]:
    alone = Alone()
    with (
        proxy(instant.url, *_FLAGS) as remote,
        proxy(instant.url, *_FLAGS, "--tokenizer", MODEL) as local,
    ):
        for path in _AGENTS:
            results = [writer.tokens(_TURN_TOKENS) for _ in range(_TURNS)]
            seconds = defaultdict[str, list[float]](list)
            for turns in range(_TURNS - _TIMED_TURNS - 1, _TURNS + 1):
                payload, as_chat = history(path, results[:turns]), history(_CHAT, results[:turns])
                direct = post(instant, path, payload)
                seconds["local"].append(post(local, path, payload) - direct)
                seconds["remote"].append(post(remote, path, payload) - direct)
                seconds["tokenize"].append(post(vllm, "/tokenize", as_chat))
                seconds["alone"].append(alone.seconds_for(as_chat))
            if _counted(local, path, payload) != _counted(remote, path, payload):
                raise RuntimeError(f"the two counts of a history differ on {path}")

            ms = {
                name: statistics.median(times[-_TIMED_TURNS:]) * 1000
                for name, times in seconds.items()
            }
            work = f"A growing history on `{path}`"
            yield compared(
                f"{work}, `--tokenizer`", ms["local"], "one `/tokenize` call", ms["tokenize"]
            )
            yield compared("The same", ms["local"], "parse, render and tokenize", ms["alone"])
            yield compared(work, ms["remote"], "one `/tokenize` call", ms["tokenize"])


class Alone:
    """The least that counting in this process could do, with the libraries as they come."""

    def __init__(self) -> None:
        self._pretrained = load_pretrained(MODEL)
        self._fast = fastokens.Tokenizer.from_json_str(self._pretrained.backend_tokenizer.to_str())

    def seconds_for(self, payload: bytes) -> float:
        started = time.perf_counter()
        messages = json.loads(payload)["messages"]
        for message in messages:
            if not isinstance(message["content"], str):
                message["content"] = str(message["content"] or "")
        self._fast.encode(self._pretrained.apply_chat_template(messages, tokenize=False))
        return time.perf_counter() - started


def _counted(server: Server, path: str, payload: bytes) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", f"/admission/check{path}", payload)
        return int(json.load(connection.getresponse())["total_tokens"])
