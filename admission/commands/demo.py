"""`admission-proxy demo`: the silent cut, and what the proxy does about it."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import AsyncIterator
from importlib.resources import files

import aiohttp
from aiohttp import web
from rich.console import Console

from admission.core.errors import BadSetting
from admission.core.jsonbody import JsonObject
from admission.counting.local import load_pretrained
from admission.runtime import system
from admission.testing.simulator import MODEL, SimulatedVllm

_MODEL_LEN = 40960
_SHAPES = ("--warmup-prompt-lens", "2048,32768", "--warmup-new-tokens", "1024,256")
_START_SECONDS = 60
_QUESTIONS = {"late": {"type": "noul", "instructions": "Was any parcel late?"}}
_DECISION = {"state": "Parcel 17 arrived two days late.", "questions": _QUESTIONS}
_CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}


async def demo(*, keep: bool) -> int:
    """Start the three servers, and show four requests. With `keep`, go on serving."""
    console = Console(highlight=False, soft_wrap=True, markup=False)
    console.print(
        f"vLLM is simulated: it counts with {MODEL}'s tokenizer, and its answers are canned."
    )
    stop = asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())
        vllm = await stack.enter_async_context(_simulated_vllm())
        shim_file = str(files("admission.shim") / "reference_shim.py")
        shim = await stack.enter_async_context(_python(shim_file, "--vllm", vllm))
        proxy = await stack.enter_async_context(
            _python("-m", "admission", "--upstream", shim, "--shim", shim_file, *_SHAPES)
        )
        system.on_stop(stop.set)
        await _wait_until_ready(session, proxy)
        as_expected = await _show(console, session, shim, proxy)
        if keep:
            _suggest(console, shim, proxy)
            await stop.wait()
    return 0 if as_expected else 1


async def _show(console: Console, session: aiohttp.ClientSession, shim: str, proxy: str) -> bool:
    async def post(
        title: str, url: str, body: JsonObject
    ) -> tuple[aiohttp.ClientResponse, JsonObject]:
        console.print(f"\n{title}", style="bold")
        async with session.post(url, json=body) as reply:
            console.print(f"   HTTP {reply.status}", style="green" if reply.ok else "red")
            return reply, await reply.json()

    log = [f"Parcel {number} arrived on time." for number in range(4000)]
    log[2000] = "Parcel 2000 arrived two days late."
    long = {"state": "\n".join(log), "questions": _QUESTIONS}

    _, cut = await post("1. A long text, straight to the shim", f"{shim}/v1/systemone", long)
    read = cut["usage"]["input_tokens"]
    console.print(
        f"   It answers, having read {read} tokens. Nothing says that the middle is gone."
    )

    refused, refusal = await post(
        "2. The same text, through the proxy", f"{proxy}/v1/systemone", long
    )
    console.print(f"   {refusal.get('error')}")

    answered, answer = await post("3. A text that fits", f"{proxy}/v1/systemone", _DECISION)
    console.print(f"   answers: {json.dumps(answer.get('answers'))}")
    console.print(f"   _admission: {json.dumps(answer.get('_admission'))}")

    chatted, _ = await post("4. A chat with no max_tokens", f"{proxy}/v1/chat/completions", _CHAT)
    filled = chatted.headers.get("X-Admission-Max-Tokens")
    console.print(f"   X-Admission-Max-Tokens: {filled}, the most that its warmup shape allows")
    return (refused.status, answered.status, chatted.status) == (422, 200, 200) and bool(filled)


def _suggest(console: Console, shim: str, proxy: str) -> None:
    console.print(f"\nThe proxy is at {proxy}, the bare shim at {shim}. Ctrl-C stops them.\n")
    for path, body in ("/v1/systemone", _DECISION), ("/v1/chat/completions", _CHAT):
        header = "-H 'Content-Type: application/json'"
        console.print(f"curl -i {proxy}{path} {header} -d '{json.dumps(body)}'")
    console.print(f"curl {proxy}/admission/limits")


@contextlib.asynccontextmanager
async def _simulated_vllm() -> AsyncIterator[str]:
    runner = web.ServerRunner(web.Server(SimulatedVllm(load_pretrained(MODEL), _MODEL_LEN).handle))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def _python(*arguments: str) -> AsyncIterator[str]:
    """Run a server on a free port, untouched by any real deployment's variables."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    foreign = ("ADMIT_", "SHIM_", "VLLM_SPYRE_", "SENDNN_")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, *arguments, "--port", str(port)),
        env={name: value for name, value in os.environ.items() if not name.startswith(foreign)},
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _wait_until_ready(session: aiohttp.ClientSession, proxy: str) -> None:
    last_reply = "no answer"
    for _ in range(_START_SECONDS * 10):
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get(f"{proxy}/readyz") as reply:
                if reply.ok:
                    return
                last_reply = await reply.text()
        await asyncio.sleep(0.1)
    raise BadSetting(f"the demo's proxy did not become ready: {last_reply}")
