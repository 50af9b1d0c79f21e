"""`admission-proxy doctor`: test the chain link by link, and name the mend for each fault."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from admission.backends.base import Backend, Finding
from admission.backends.routes import counted_somewhere
from admission.config.certificate import load_certificate
from admission.config.settings import Settings
from admission.dialects.replies import ReplyScanner
from admission.errors import BadSetting, Refusal
from admission.gate import Gate, Request, open_gate
from admission.jsonbody import encode
from admission.logs import printable
from admission.policy.limits import Window

_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}
_REQUEST_SECONDS = 60


async def doctor(settings: Settings) -> int:
    async with open_gate(settings) as gate:
        findings = [*await _examine(gate), *_certificate(settings)]
    console = Console(soft_wrap=True)
    for level, subject, text in findings:
        console.print(
            Text.assemble((f"{level:5}", _STYLES[level]), f"{subject:10} {printable(text)}")
        )
    return 1 if any(finding.level == "FAIL" for finding in findings) else 0


async def _examine(gate: Gate) -> list[Finding]:
    await gate.watch.look()
    settings, state = gate.rules.settings, gate.watch.state
    backend, findings = state.backend, []
    if backend.kind:
        names = ", ".join(backend.models) or "no model that it lists"
        text = f"{backend.engine_title} at {backend.origin} serves {names}"
        findings += [Finding("ok", "server", text), *backend.examine(), *_hardware(gate, backend)]
    if state.reason:
        return [*findings, Finding("FAIL", "chain", state.reason)]
    findings += _cap(gate, backend)
    if settings.shadow:
        findings.append(Finding("note", "shadow", "--shadow is on, so nothing will be refused"))
    for path in filter(counted_somewhere, settings.pass_):
        findings.append(Finding("note", "pass", f"{path} can be counted, but --pass opens it"))
    return findings if backend.ran_a_test else [*findings, await _tiny_request(gate, backend)]


def _certificate(settings: Settings) -> Iterator[Finding]:
    try:
        if load_certificate(settings):
            yield Finding("ok", "tls", f"{settings.ssl_certfile} loads, with its key")
    except BadSetting as error:
        yield Finding("FAIL", "tls", str(error))


def _cap(gate: Gate, backend: Backend) -> Iterator[Finding]:
    cap = gate.rules.settings.cap
    lengths = [backend.model_len, *(value for value, _ in backend.own_limits().values())]
    takes = min(filter(None, (*lengths, gate.rules.settings.max_model_len)), default=None)
    if cap == "auto":
        yield Finding("ok", "cap", "it is auto, so only the server's own limits apply")
    elif takes and cap <= takes:
        yield Finding("ok", "cap", f"{cap} is within the {takes} tokens that the server takes")
    elif takes:
        text = (
            f"{cap} is above the {takes} tokens that the server takes, so that limit refuses first"
        )
        yield Finding("note", "cap", text)


def _hardware(gate: Gate, backend: Backend) -> Iterator[Finding]:
    if not (reported := backend.model_len):
        return
    limits = gate.rules.limits(Window(reported))
    if (given := gate.rules.settings.max_model_len) and given > backend.longest_model_len:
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


async def _tiny_request(gate: Gate, backend: Backend) -> Finding:
    """Try the routes in turn, since a model may have no chat template, or may only embed."""
    named = backend.first_model
    failures = []
    for api in backend.apis:
        for path in (prefix + api.name for prefix in backend.prefixes if api.sample):
            payload, route = encode(named | (api.sample or {})), gate.route("POST", path)
            verdict = await gate.judge(route, Request(payload))
            if not (verdict.count and isinstance(route.origin, str)):
                failures.append(f"{path}: {verdict.summary()['message'] or 'it is not counted'}")
                continue
            try:
                answer = await gate.site.client.call(
                    route.origin, path, payload, timeout=_REQUEST_SECONDS
                )
            except Refusal as refusal:
                return Finding("FAIL", "request", refusal.message)
            said = f"{path} answered {answer.status}"
            if answer.status in (401, 403):
                return Finding("FAIL", "request", f"{said}; check --upstream-api-key")
            if answer.status != 200:
                failures.append(said)
                continue
            billed = ReplyScanner.bill_in(encode(answer.body), api.bill)
            text = f"{path} billed {billed} tokens for a request counted at {verdict.count.total}"
            if billed and not verdict.count.agrees_with(billed):
                return Finding("FAIL", "request", f"{text}; check --tokenizer and --vllm")
            return Finding("ok", "request", text)
    return Finding("FAIL", "request", f"no tiny request ran: {'; '.join(failures)}")
