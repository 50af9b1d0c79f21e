"""`admission-proxy doctor`: test the chain link by link, and name the mend for each fault."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rich.console import Console
from rich.text import Text

from admission.client import Client
from admission.counting.conversation import Feature
from admission.counting.counter import Counter
from admission.counting.prompts import Caller
from admission.dialects.routes import VllmRoute
from admission.discovery import Engine
from admission.errors import Refusal
from admission.gate import Gate
from admission.jsonbody import JsonObject
from admission.logs import printable
from admission.monitor import Monitor
from admission.startup import Setup
from admission.vendor.shim import Shim
from admission.vendor.trim import context_limit, record_limit

_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}
_REQUEST_SECONDS = 60
_TINY_REQUESTS: dict[str, JsonObject] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/classify": {"input": "Hi"},
}


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


async def doctor(setup: Setup) -> int:
    async with setup.client() as client:
        findings = await _examine(setup, client)
    console = Console(soft_wrap=True)
    for level, subject, text in findings:
        console.print(
            Text.assemble((f"{level:5}", _STYLES[level]), f"{subject:10} {printable(text)}")
        )
    return 1 if any(finding.level == "FAIL" for finding in findings) else 0


async def _examine(setup: Setup, client: Client) -> list[Finding]:
    # The server's own monitor, so that the two cannot come to different conclusions.
    monitor = Monitor(setup, client)
    await monitor.refresh()
    gate, engine = monitor.gate, monitor.engine
    findings = []
    if gate and engine:
        kind = "KServe" if engine.is_kserve else "vLLM"
        names = ", ".join(name for name, _ in engine.models) or "a model"
        findings.append(Finding("ok", "server", f"{kind} at {engine.origin} serves {names}"))
        findings += _tokenizer(gate.counter)
        findings += _hardware(setup, gate, engine)
    if monitor.problem:
        return [*findings, Finding("FAIL", "chain", monitor.problem)]
    assert gate
    assert engine
    findings += _cap(setup, gate)
    if setup.settings.shadow:
        findings.append(Finding("note", "shadow", "--shadow is on, so nothing will be refused"))
    if gate.shim:
        return findings + list(_shim(gate.shim, setup))
    return [*findings, await _tiny_request(setup, client, gate, engine)]


def _tokenizer(counter: Counter) -> Iterator[Finding]:
    if not counter.local:
        yield Finding("ok", "tokenizer", "counts come from /tokenize")
    elif not counter.remote:
        yield Finding(
            "note", "tokenizer", "no /tokenize can confirm --tokenizer, so counts are inexact"
        )
    elif counter.disagreement:
        mend = "give --tokenizer what vLLM loads, or leave it out"
        yield Finding("FAIL", "tokenizer", f"{counter.local.name}: {counter.disagreement}; {mend}")
    elif left := sorted(set(Feature) - counter.trusted - {Feature.OTHER}):
        text = f"--tokenizer agrees on text; /tokenize will count requests with {', '.join(left)}"
        yield Finding("note", "tokenizer", text)
    else:
        yield Finding("ok", "tokenizer", f"{counter.local.name} agrees with /tokenize")


def _cap(setup: Setup, gate: Gate) -> Iterator[Finding]:
    cap, takes = gate.limits.cap, {"the model": gate.limits.model_len}
    if gate.shim and (
        limits := [n for n in (record_limit(gate.shim), context_limit(gate.shim)) if n]
    ):
        takes["the shim"] = min(limits)
    who = min(takes, key=takes.__getitem__)
    if cap <= takes[who]:
        yield Finding("ok", "cap", f"{cap} is within the {takes[who]} tokens that {who} takes")
        return
    # Nothing is cut either way. But a cap that was chosen and is not the real limit misleads.
    chosen = setup.settings.source_of("cap") != "default"
    text = (
        f"{cap} is above the {takes[who]} tokens that {who} takes, so that limit refuses first; "
        f"pass --cap {takes[who]}, or let {who} take more"
    )
    yield Finding("FAIL" if chosen else "note", "cap", text)


def _hardware(setup: Setup, gate: Gate, engine: Engine) -> Iterator[Finding]:
    limits, remote = gate.limits, gate.counter.remote
    reported = engine.model_len or (remote and remote.model_len) or limits.model_len
    if (given := setup.settings.max_model_len) and given > reported:
        text = f"--max-model-len {given} is above the server's {reported}; leave it out"
        yield Finding("FAIL", "length", text)
    if limits.block_size and limits.block_size >= limits.model_len:
        text = f"no block leaves room for output in {limits.model_len} tokens; check --block-size"
        yield Finding("FAIL", "shapes", text)
    if not limits.shapes:
        return
    derived = max(map(sum, limits.shapes))
    if derived == reported:
        yield Finding("ok", "shapes", f"they give the model length, {derived}")
    else:
        yield Finding(
            "FAIL",
            "shapes",
            f"they give a model length of {derived}, but the server has {reported}; set "
            "--warmup-prompt-lens and --warmup-new-tokens to the server's own",
        )


def _shim(shim: Shim, setup: Setup) -> Iterator[Finding]:
    strict = setup.settings.on_count_mismatch == "withhold"
    how = "billed a test decision as counted" if strict else "answered a test decision"
    yield Finding("ok", "shim", f"{setup.settings.upstream} {how}")
    configured, running = shim.file.contract.max_state_tokens, shim.health.max_state_tokens
    # The latest shim's state_cap says that a variable, not a config, moved it.
    if configured != running and shim.health.state_cap is None:
        yield Finding(
            "FAIL",
            "config",
            f"{shim.file.config_path} has max_state_tokens {configured} where the running shim "
            f"has {running}; point --shim-config at the config it runs with",
        )


async def _tiny_request(setup: Setup, client: Client, gate: Gate, engine: Engine) -> Finding:
    """Try the routes in turn, since a model may have no chat template, or may only embed."""
    named = {"model": engine.models[0][0]} if engine.models else {}
    prefixes = ("/openai", "") if engine.is_kserve else ("",)
    failures = []
    for path in (prefix + path for path in _TINY_REQUESTS for prefix in prefixes):
        route = setup.router.match("POST", path)
        assert isinstance(route, VllmRoute)
        payload = json.dumps(named | _TINY_REQUESTS[route.name]).encode()
        count = (await gate.judge(route, payload, "application/json", Caller())).count
        if not count:
            continue
        try:
            answer = await client.call(engine.origin + path, payload, timeout=_REQUEST_SECONDS)
        except Refusal as refusal:
            return Finding("FAIL", "request", refusal.message)
        if answer.status in (401, 403):
            return Finding(
                "FAIL", "request", f"{path} answered {answer.status}; check --upstream-api-key"
            )
        if answer.status != 200:
            failures.append(f"{path} answered {answer.status}")
            continue
        billed = (answer.body.get("usage") or {}).get("prompt_tokens")
        text = f"{path} billed {billed} tokens for a request counted at {count.total}"
        if isinstance(billed, int) and not count.agrees_with(billed):
            return Finding("FAIL", "request", f"{text}; check --tokenizer and --vllm")
        return Finding("ok", "request", text)
    return Finding(
        "FAIL", "request", f"no tiny request ran: {', '.join(failures)}; see the server's log"
    )
