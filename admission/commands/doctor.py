"""`admission-proxy doctor`: test the chain link by link, and name the fix for each fault."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console
from rich.text import Text

from admission.apis.replies import usage_in
from admission.backends.kinds import known_api
from admission.commands.agents import AGENTS
from admission.commands.blindspots import blind_spots, scope_of, why_no_tools
from admission.config.certificate import check_dates, load_certificate
from admission.config.settings import Settings
from admission.core.audit import Over, Short, audit
from admission.core.errors import BadSetting, Refusal
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import Window
from admission.core.server import Diagnosis, Server
from admission.gate.gate import Gate, open_gate
from admission.gate.request import Request
from admission.runtime.logs import printable

_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}
_REQUEST_SECONDS = 60


async def doctor(settings: Settings, model: str | None) -> int:
    async with open_gate(settings) as gate:
        findings = [*await _examine(gate, model), *_certificate(settings)]
    console = Console(soft_wrap=True)
    for level, subject, text in findings:
        console.print(
            Text.assemble((f"{level:5}", _STYLES[level]), f"{subject:10} {printable(text)}")
        )
    return 1 if any(finding.level == "FAIL" for finding in findings) else 0


async def _examine(gate: Gate, model: str | None) -> list[Diagnosis]:
    await gate.watch.look()
    settings, state = gate.rules.settings, gate.watch.state
    server = state.server
    named = {"model": model} if model else server.first_model
    # Its sample chats are also the local tokenizer's trials, so they are judged first.
    unread = [] if state.reason else await blind_spots(gate, server, named)
    findings = []
    if server.kind:
        names = ", ".join(server.models) or "no model that it lists"
        text = f"{server.title} at {server.origin} serves {names}"
        counting = [server.counter.diagnosis()] if server.counter else []
        findings = [Diagnosis("ok", "server", text), *counting, *server.diagnoses]
        findings += _hardware(gate, server)
    if state.reason:
        return [*findings, Diagnosis("FAIL", "chain", state.reason)]
    findings += await _lengths(gate, server, named.get("model"))
    findings += unread
    findings += _cap(gate, server)
    if settings.shadow:
        findings.append(Diagnosis("note", "shadow", "--shadow is on, so nothing will be refused"))
    for path in filter(known_api, settings.pass_):
        findings.append(Diagnosis("note", "pass", f"{path} can be counted, but --pass opens it"))
    return [*findings, await _tiny_request(gate, server, named)]


async def _lengths(gate: Gate, server: Server, tested: str | None) -> list[Diagnosis]:
    """Only the model that is tested is loaded."""
    lengths, scope = dict(server.models), None
    with suppress(BadSetting):  # it may only embed
        scope = await scope_of(gate, tested or "")
        lengths.pop(f"{tested}:latest", None)  # Ollama's full name for it
        lengths[tested or "the model"] = scope.limit
    findings = []
    for model, length in lengths.items():
        with suppress(Refusal):
            length = length or (await server.length_of(model) if server.length_of else None)
        if length := length or server.model_len:
            needs = {name: a.least_window for name, a in AGENTS.items() if length < a.least_window}
            text = f"{model} takes {length} tokens"
            if needs:
                text += f", too few for {', '.join(f'{k} ({n})' for k, n in needs.items())}."
                text += " That matters only to those coding agents."
            if needs and scope and model == tested:
                text += f" {scope.advice(min(needs.values()))}"
            findings.append(Diagnosis("note" if needs else "ok", "context", text.rstrip()))
    if scope and (why := await why_no_tools(gate, {"model": tested} if tested else {})):
        findings.append(Diagnosis("note", "tools", why))
    return findings


def _certificate(settings: Settings) -> Iterator[Diagnosis]:
    try:
        if certificate := load_certificate(settings):
            check_dates(settings, certificate)
            yield Diagnosis(
                "ok", "tls", f"{settings.ssl_certfile} loads, with its key, and is in date"
            )
    except BadSetting as error:
        yield Diagnosis("FAIL", "tls", str(error))


def _cap(gate: Gate, server: Server) -> Iterator[Diagnosis]:
    cap = gate.rules.settings.cap
    lengths = [server.model_len, *(value for value, _ in server.limits.values())]
    takes = min(filter(None, (*lengths, gate.rules.settings.max_model_len)), default=None)
    if cap == "auto":
        yield Diagnosis("ok", "cap", "it is auto, so only the server's own limits apply")
    elif takes and cap <= takes:
        yield Diagnosis("ok", "cap", f"{cap} is within the {takes} tokens that the server takes")
    elif takes:
        text = (
            f"{cap} is above the {takes} tokens that the server takes, so that limit refuses first"
        )
        yield Diagnosis("note", "cap", text)


def _hardware(gate: Gate, server: Server) -> Iterator[Diagnosis]:
    if not (reported := server.model_len):
        return
    limits = gate.rules.limits(Window(reported))
    if (given := gate.rules.settings.max_model_len) and given > server.longest_model_len:
        text = f"--max-model-len {given} is above the server's {reported}; leave it out"
        yield Diagnosis("FAIL", "length", text)
    if limits.block_size and limits.block_size >= limits.model_len:
        text = f"no block leaves any output in {limits.model_len} tokens; check --block-size"
        yield Diagnosis("FAIL", "shapes", text)
    if not limits.shapes:
        return
    derived = max(map(sum, limits.shapes))
    if derived == reported:
        yield Diagnosis("ok", "shapes", f"they give the model length, {derived}")
    else:
        yield Diagnosis(
            "FAIL",
            "shapes",
            f"they give a model length of {derived}, but the server has {reported}; set "
            "--warmup-prompt-lens and --warmup-new-tokens to the server's own",
        )


async def _tiny_request(gate: Gate, server: Server, model: JsonObject) -> Diagnosis:
    """Try the routes in turn, since a model may have no chat template, or may only embed."""
    failures = defaultdict[str, list[str]](list)
    for pattern, endpoint in server.endpoints.items():
        api, path = endpoint.api, pattern.rstrip("*")
        if not (api.sample and path.endswith(api.name)):
            continue
        payload = encode(model | api.sample)
        verdict = await gate.verdict_on(gate.route("POST", path), Request(payload))
        if not (count := verdict.count):
            failures[verdict.summary()["message"]].append(path)
            continue
        try:
            answer = await gate.site.client.call(
                endpoint.identity.origin, path, payload, timeout=_REQUEST_SECONDS
            )
        except Refusal as refusal:
            return Diagnosis("FAIL", "request", refusal.message)
        said = f"answered {answer.status}"
        if answer.status in (401, 403):
            return Diagnosis("FAIL", "request", f"{path} {said}; check --upstream-api-key")
        if answer.status != 200:
            failures[said].append(path)
            continue
        billed = usage_in(answer.body, api)
        text = f"{path} reported {billed} tokens for a request counted at {count.total}"
        if not isinstance(audit(count, billed), Short | Over):
            return Diagnosis("ok", "request", text)
        # The operator may have said that this server bills in a way of its own.
        strict = gate.rules.settings.on_count_mismatch == "withhold"
        return Diagnosis(
            "FAIL" if strict else "note", "request", f"{text}; check --tokenizer and --vllm"
        )
    reasons = "; ".join(f"{', '.join(paths)}: {why}" for why, paths in failures.items())
    return Diagnosis("FAIL", "request", f"no tiny request ran: {reasons}")
