"""The time and memory that a request costs grow in proportion to its bytes, or it is refused.

Each string and each list of a sound request is grown, alone and in pairs. Cost is measured in
bytes allocated and bytes sent, never by the clock. `make fuzz` tries every pair.
"""

import itertools
import json
import os
import random
import tracemalloc

import pytest

from admission.core.job import Caller
from admission.gate.request import Request
from admission.runtime.client import Answer
from tests.contract.requests import request_for, runs_a_prompt
from tests.standins import MAKERS
from tests.support import agents
from tests.support.requests import decision

PAIRS = None if os.environ.get("FUZZ") else 3
LETTERS, ITEMS = 20_000, 400
_OPTIONS = {"keep_alive": "5m", "options": {"stop": ["x"]}, "chat_template_kwargs": {"a": "b"}}
_LISTS = {"prompt": ["a"], "input": ["a"]}
_RICH = {
    "/chat/completions": agents.openai_agent(),
    "/responses": agents.codex() | {"tools": agents.codex()["tools"][:2]},
    "/messages": agents.claude_code(),
    "/systemone": decision({"a": ["b"]}, 2),
}


def places(value, path=()):
    if isinstance(value, str | list):
        yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def grown(body, *paths):
    body = json.loads(json.dumps(body))
    for *outer, last in sorted(paths, key=len, reverse=True):
        holder = body
        for step in outer:
            holder = holder[step]
        value = holder[last]
        holder[last] = (
            "1" * LETTERS + value if isinstance(value, str) else value + value[-1:] * ITEMS
        )
    return json.dumps(body).encode()


def cases(path):
    plain = request_for(path, "a") | _OPTIONS
    rich = [body | _OPTIONS for end, body in _RICH.items() if path.endswith(end)]
    for body in rich or [plain, plain | {key: one for key, one in _LISTS.items() if key in plain}]:
        found = list(places(body))
        lists = [one for one in found if isinstance(json.loads(json.dumps(_at(body, one))), list)]
        # A list inside the one that grows, or a string inside it, makes a body that large itself.
        pairs = [
            (a, b)
            for a, b in itertools.product(lists, found)
            if a != b[: len(a)] and b != a[: len(b)]
        ]
        alone = [(one,) for one in found]
        for chosen in pairs, alone:
            sampled = random.Random(path).sample(chosen, min(PAIRS or len(chosen), len(chosen)))
            yield from ((paths, grown(body, *paths)) for paths in sampled)


def _at(value, path):
    return _at(value[path[0]], path[1:]) if path else value


async def cost(proxy, path, body):
    """The verdict, the bytes sent to the server, and the peak of the memory allocated."""
    client, sent, calls = proxy.gate.site.client, [0], itertools.count()

    async def call(origin, route, payload=None, **options):
        sent[0] += len(payload or b"")
        if payload and (len(payload) > 2000 or next(calls) > 50):  # the stand-in's work is not ours
            return Answer(200, _ANY_COUNT, {})
        return await type(client).call(client, origin, route, payload, **options)

    client.call = call
    tracemalloc.start()
    try:
        with (caller := Caller()).lifetime:
            verdict = await proxy.gate.verdict_on(
                proxy.gate.route("POST", path), Request(body, caller=caller)
            )
        return verdict, sent[0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        del client.call


_ANY_COUNT = {"tokens": [1], "token_strs": [], "input_tokens": 1, "prompt_eval_count": 1}
_ANY_COUNT |= {"prompt": "a", "_debug_info": {}}


def check(verdict, sent, peak, body, named):
    assert not verdict.refusal or verdict.refusal.blames_client, (named, verdict)
    assert sent < 2_000_000 + 80 * len(body), named
    assert peak < 4_000_000 + 200 * len(body), named


@pytest.mark.parametrize("name", MAKERS)
async def test_no_growth_costs_out_of_proportion(serve, start, name):
    server = start.server(MAKERS[name](8192))
    proxy, server.remembers = await serve(server), False
    await proxy.stop_watching()
    for path in filter(runs_a_prompt, server.posts()):
        for paths, body in cases(path):
            check(*await cost(proxy, path, body), body, (path, paths))


_TOOL = {"type": "function", "name": "f"}
_NAMESPACE = {
    "input": "a",
    "tools": [{"type": "namespace", "name": "n" * 100_000, "tools": [_TOOL] * 1500}],
}
_PARTS = [{"role": "r" * 100_000, "content": [{"type": "text", "text": "a"}] * 1500}]
_BATCH = {"messages": [[{"role": "user", "content": "a"}]] * 1000, "chat_template": "t" * 100_000}


@pytest.mark.parametrize(
    ("name", "path", "body"),
    [
        ("vllm", "/v1/responses", _NAMESPACE),
        ("vllm", "/v1/chat/completions/batch", _BATCH),
        ("vllm", "/v1/completions", {"prompt": ["a"] * 1000, "model": "m" * 4000}),
        ("llama.cpp-9222", "/v1/embeddings", {"input": [""] * 16000, "model": "m" * 4000}),
        ("ollama", "/v1/chat/completions", {"messages": _PARTS}),
        ("ollama", "/api/embed", {"input": ["a"] * 2000, "options": {"stop": ["s" * 100_000]}}),
    ],
    ids=range(6),
)
async def test_a_field_that_is_repeated_for_each_item_is_refused(serve, start, name, path, body):
    proxy, raw = (
        await serve(start.server(MAKERS[name](8192))),
        json.dumps({"model": "smol"} | body).encode(),
    )
    verdict, *spent = await cost(proxy, path, raw)
    check(verdict, *spent, raw, path)
    assert "over" in verdict.refusal.message
