"""The latency that counting adds, beside the plain ways of counting."""

import http.client
import json
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from admission.backends.shim.loader import load_shim
from admission.testing.simulator import MODEL
from bench.processes import SHIM, Server
from bench.text import Writer

# Takes a fresh text, and gives the seconds that it cost.
Contender = Callable[[str], float]

_CONTRACT = load_shim(SHIM).contract


def post(server: Server, path: str, payload: bytes, expect: int = 200, **headers: str) -> float:
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.connect()
        started = time.perf_counter()
        connection.request("POST", path, payload, {"Content-Type": "application/json", **headers})
        reply = connection.getresponse()
        body = reply.read()
        json.loads(body)
        seconds = time.perf_counter() - started
    if reply.status != expect:
        raise RuntimeError(f"{path} answered {reply.status}: {body[:300]!r}")
    return seconds


def questions(count: int) -> dict[str, Any]:
    criteria = {"finance": "money is owed", "legal": "a contract is broken", "none": None}
    asked = "Reading paragraph {} of the record, which team should act on it?"
    return {f"q{n}": {"instructions": asked.format(n), "criteria": criteria} for n in range(count)}


def chat(text: str) -> bytes:
    return json.dumps({"model": MODEL, "messages": [{"role": "user", "content": text}]}).encode()


def one_call_per_question(vllm: Server, count: int) -> Contender:
    def run(text: str) -> float:
        prompts = (_CONTRACT.question_prompt(text, one)[0] for one in questions(count).values())
        payloads = (json.dumps({"prompt": one, "add_special_tokens": False}) for one in prompts)
        return sum(post(vllm, "/tokenize", payload.encode()) for payload in payloads)

    return run


def added_to_decision(proxy: Server, direct: Server, count: int) -> Contender:
    def run(text: str) -> float:
        payload = json.dumps({"state": text, "questions": questions(count)}).encode()
        return post(proxy, "/v1/systemone", payload) - post(direct, "/v1/systemone", payload)

    return run


def added_to_chat(proxy: Server, direct: Server) -> Contender:
    path = "/v1/chat/completions"
    return lambda text: post(proxy, path, chat(text)) - post(direct, path, chat(text))


def race(
    contenders: Mapping[str, tuple[Contender, int]], writer: Writer, rounds: int, warm_up: int = 2
) -> dict[str, float]:
    """Median milliseconds of each, on texts of its size. They take turns."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, (contender, tokens) in contenders.items():
            seconds[name].append(contender(writer.tokens(tokens)))
    return {name: statistics.median(times[warm_up:]) * 1000 for name, times in seconds.items()}
