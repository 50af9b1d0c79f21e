"""`make soak`: a long run of mixed requests, in front of servers that keep dying.

The shim comes back with another limit each time, which is when a cut is likeliest to slip through.
Exits 1 if a promise was broken, and writes its figures into docs/guarantees.md.
"""

import asyncio
import collections
import json
import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import uvloop

from admission.core.jsonbody import JsonObject
from bench.pages import machine, publish, table
from bench.processes import SHIM, Server, proxy, python

_REQUESTS = 100_000
_WARM_UP = 5_000
_DEADLINE_SECONDS = 1800
_CLIENTS = 16
_KILL_EVERY_SECONDS = 15
_REPLY_SECONDS = 30
_CAP = 600
_SHIM_LIMITS = (400, 200)
_CHAT = "/v1/chat/completions"
_QUESTIONS = {name: {"type": "noul", "instructions": f"Is it {name}?"} for name in ("late", "lost")}
_KINDS = {
    "decision": 30,
    "long decision": 15,
    "chat": 20,
    "long chat": 10,
    "stream": 15,
    "abandoned": 10,
}
_BROKEN = {
    "cut": "Answers made from a cut prompt",
    "no reply": "Requests left with no reply",
    "false refusal": "False refusals",
    "unexpected": "Any other unexpected reply",
}
_EXPECTED = {
    "answered": "Answered in full",
    "refused": "Rightly refused",
    "abandoned": "Abandoned by the client",
    "unavailable": "502 or 503 during an outage",
    "stream cut": "Streams visibly cut by a kill",
}


def _words(count: int) -> str:
    """Each is one token, so the size of every prompt is known without asking the proxy."""
    return "a" + " a" * (count - 1)


class Soak:
    def __init__(
        self, session: aiohttp.ClientSession, front: Server, decision_overhead: int
    ) -> None:
        self._session = session
        self._front = front
        self._decision_overhead = decision_overhead
        self._random = random.Random(0)
        self.outcomes = collections.Counter[str]()

    async def run(self, requests: int) -> None:
        async def client() -> None:
            while self.outcomes.total() < requests:
                outcome = await self._one()
                self.outcomes[outcome] += 1
                if outcome == "unavailable":
                    await asyncio.sleep(0.2)  # or outages would use the whole run up

        await asyncio.gather(*(client() for _ in range(_CLIENTS)))

    async def _one(self) -> str:
        (kind,) = self._random.choices(list(_KINDS), list(_KINDS.values()))
        size = (
            self._random.randint(150, 800)
            if kind == "long decision"
            else self._random.randint(1, 200)
        )
        body: JsonObject
        if "decision" in kind:
            path, body = "/v1/systemone", {"state": _words(size), "questions": _QUESTIONS}
        else:
            size += _CAP if kind == "long chat" else 0
            turn = {"role": "user", "content": _words(size)}
            path, body = _CHAT, {"messages": [turn], "stream": kind in ("stream", "abandoned")}
        try:
            async with self._session.post(self._front.url + path, json=body) as reply:
                if kind == "abandoned" and reply.status == 200:
                    reply.close()
                    return "abandoned"
                return self._judge(kind, size, reply.status, await reply.read())
        except aiohttp.ClientPayloadError:
            return "stream cut" if kind == "stream" else "no reply"
        except (aiohttp.ClientError, TimeoutError):
            return "no reply"

    def _judge(self, kind: str, size: int, status: int, raw: bytes) -> str:
        if status in (502, 503):
            return "unavailable"
        if status == 422:
            if "decision" not in kind:
                return "refused" if kind == "long chat" else "false refusal"
            limit = json.loads(raw).get("cap")
            over = size + (self._decision_overhead if limit == _CAP else 0)
            return "refused" if limit in (_CAP, *_SHIM_LIMITS) and over > limit else "false refusal"
        if status != 200 or kind == "long chat":
            return "unexpected"
        if kind == "stream":
            return "answered" if raw.endswith(b"data: [DONE]\n\n") else "unexpected"
        if kind == "chat":
            return "answered"
        read = json.loads(raw)["usage"]["input_tokens"]
        return "answered" if read == size + self._decision_overhead else "cut"


def _write_config(path: Path, limit: int) -> None:
    config: JsonObject = json.loads(SHIM.with_name("serve_config.json").read_bytes())
    config["prompt"]["max_state_tokens"] = limit
    path.write_text(json.dumps(config))


async def _kill_in_turn(shim: Server, vllm: Server, config: Path, kills: list[Server]) -> None:
    while True:
        for server, limit in zip((shim, vllm, shim), (1, 1, 0), strict=True):
            await asyncio.sleep(_KILL_EVERY_SECONDS)
            server.kill()
            _write_config(config, _SHIM_LIMITS[limit])
            server.start()
            kills.append(server)


async def _at_rest(front: Server) -> tuple[float, int]:
    await asyncio.sleep(10)  # for the servers to come back, and idle connections to close
    front.get("/readyz")
    return front.megabytes(), front.open_files()


async def soak(front: Server, shim: Server, vllm: Server, config: Path) -> bool:
    timeout = aiohttp.ClientTimeout(total=_REPLY_SECONDS)
    connector = aiohttp.TCPConnector(keepalive_timeout=2)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
        one_token = {"state": _words(1), "questions": _QUESTIONS}
        async with session.post(f"{shim.url}/v1/systemone", json=one_token) as reply:
            load = Soak(session, front, (await reply.json())["usage"]["input_tokens"] - 1)
        await load.run(_WARM_UP)
        before, started = await _at_rest(front), time.monotonic()
        kills: list[Server] = []
        killing = asyncio.create_task(_kill_in_turn(shim, vllm, config, kills))
        await load.run(_WARM_UP + _REQUESTS)
        killing.cancel()
        minutes, after = (time.monotonic() - started) / 60, await _at_rest(front)

    rows = [[label, f"{load.outcomes[name]:,}"] for name, label in (_BROKEN | _EXPECTED).items()]
    rows.append(["Memory, after warm-up and at the end", f"{before[0]:.0f} MB, {after[0]:.0f} MB"])
    rows.append(["Open files, likewise", f"{before[1]}, {after[1]}"])
    summary = (
        f"{load.outcomes.total():,} requests in {minutes:.0f} minutes, on {machine()}. "
        f"The shim was killed {kills.count(shim)} times, and vLLM {kills.count(vllm)}.\n\n"
    )
    publish("guarantees.md", summary + table(["Outcome", "Measured"], rows))
    flat = after[0] < before[0] * 1.1 and after[1] <= before[1] + 2
    return flat and not any(load.outcomes[name] for name in _BROKEN)


def main() -> int:
    with ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "serve_config.json"
        _write_config(config, _SHIM_LIMITS[0])
        vllm = stack.enter_context(
            python("-m", "tests.standins", "vllm-tokenizer", 40960, "{port}")
        )
        shim = stack.enter_context(
            python(SHIM, "--config", config, "--vllm", vllm.url, "--port", "{port}")
        )
        front = stack.enter_context(
            proxy(shim.url, "--shim", SHIM, "--shim-config", config, "--cap", _CAP)
        )
        kept = uvloop.run(asyncio.wait_for(soak(front, shim, vllm, config), _DEADLINE_SECONDS))
    return 0 if kept else 1


if __name__ == "__main__":
    raise SystemExit(main())
