"""`admission-proxy doctor`: test the server and the settings, and name the fix for each fault."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console
from rich.text import Text

from admission.apis.replies import usage_in
from admission.backends.kinds import known_api
from admission.commands.agents import AGENTS
from admission.commands.blindspots import blind_spots, scope_of, shims_blind_spots, why_no_tools
from admission.config.certificate import check_dates, load_certificate
from admission.config.settings import Settings
from admission.core.audit import Over, Short, audit
from admission.core.count import Count
from admission.core.errors import BadSetting, Refusal
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import Window
from admission.core.server import Diagnosis, Server
from admission.core.verdict import Scope
from admission.gate.gate import Gate, open_gate
from admission.gate.request import Request
from admission.runtime.logs import printable

_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}
_REQUEST_SECONDS = 60


async def doctor(settings: Settings, model: str | None) -> int:
    """Print a line for each test, and give the exit status."""
    async with open_gate(settings) as gate:
        diagnoses = await _examine(gate, model)
    diagnoses += _certificate(settings)
    console = Console(soft_wrap=True)
    for level, subject, text in diagnoses:
        label = f"{level:5}", _STYLES[level]
        console.print(Text.assemble(label, f"{subject:10} {printable(text)}"))
    return 1 if any(diagnosis.level == "FAIL" for diagnosis in diagnoses) else 0


async def _examine(gate: Gate, model: str | None) -> list[Diagnosis]:
    await gate.watch.look()
    settings = gate.policy.settings
    state = gate.watch.state
    server = state.server
    if state.reason:
        return [*_identity(gate, server), Diagnosis("FAIL", "server", state.reason)]

    model = model or await _model_to_test(gate, server)
    model_field: JsonObject = {"model": model} if model else {}
    # Its sample chats are also the local tokenizer's crosschecks, so they are judged first.
    template = await blind_spots(gate, server, model_field)
    diagnoses = _identity(gate, server)
    if model and len(server.models) > 1:
        text = f"the tests below use {model}; to test another, give --model NAME"
        diagnoses.append(Diagnosis("ok", "model", text))
    diagnoses += await _context_lengths(gate, server, model)
    diagnoses += template
    if settings.shim:
        diagnoses.append(await shims_blind_spots(gate))
    diagnoses += _cap(gate, server)
    if settings.shadow:
        diagnoses.append(Diagnosis("note", "shadow", "--shadow is on, so nothing will be refused"))
    for path in filter(known_api, settings.pass_):
        diagnoses.append(Diagnosis("note", "pass", f"{path} can be counted, but --pass opens it"))
    diagnoses.append(await _tiny_request(gate, server, model_field))
    return diagnoses


async def _model_to_test(gate: Gate, server: Server) -> str | None:
    """Give the first model that takes a chat, or else the first of all."""
    if len(server.models) > 1:
        for model in server.models:
            with suppress(BadSetting):
                await scope_of(gate, model)
                return model
    return next(iter(server.models), None)


def _identity(gate: Gate, server: Server) -> list[Diagnosis]:
    """Say what the server is, and how its prompts are counted."""
    if server.kind is None:
        return []
    names = ", ".join(server.models) or "no model that it lists"
    diagnoses = [Diagnosis("ok", "server", f"{server.title} at {server.origin} serves {names}")]
    if server.counter:
        diagnoses.append(server.counter.diagnosis())
    return [*diagnoses, *server.diagnoses, *_hardware(gate, server)]


async def _context_lengths(gate: Gate, server: Server, tested: str | None) -> list[Diagnosis]:
    """Give each model's context length. Only the one that is tested is loaded."""
    lengths = dict(server.models)
    scope = None
    with suppress(BadSetting):  # it may only embed
        scope = await scope_of(gate, tested or "")
        lengths.pop(f"{tested}:latest", None)  # Ollama's full name for it
        lengths[tested or "the model"] = scope.limit
    diagnoses = []
    for model, length in lengths.items():
        if not length and server.length_of:
            with suppress(Refusal):
                length = await server.length_of(model)
        length = length or server.model_len
        if length and gate.policy.settings.agent:
            diagnoses.append(_room_for_agents(model, length, scope if model == tested else None))
        elif length:
            diagnoses.append(Diagnosis("ok", "context", f"{model} takes {length} tokens"))
    if scope:
        why = await why_no_tools(gate, {"model": tested} if tested else {})
        if why:
            diagnoses.append(Diagnosis("note", "tools", why))
    return diagnoses


def _room_for_agents(model: str, length: int, scope: Scope | None) -> Diagnosis:
    text = f"{model} takes {length} tokens"
    unmet = {
        name: agent.least_window for name, agent in AGENTS.items() if length < agent.least_window
    }
    if not unmet:
        return Diagnosis("ok", "context", text)
    agents = ", ".join(f"{name} ({needed})" for name, needed in unmet.items())
    text += f", too few for {agents}."
    if scope:
        text += f" {scope.advice(min(unmet.values()))}"
    return Diagnosis("note", "context", text.rstrip())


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
    cap = gate.policy.settings.cap
    lengths = [server.model_len, *(value for value, _ in server.limits.values())]
    takes = min(filter(None, (*lengths, gate.policy.settings.max_model_len)), default=None)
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
    reported = server.model_len
    if not reported:
        return
    limits = gate.policy.limits(Window(reported))
    max_model_len = gate.policy.settings.max_model_len
    if max_model_len and max_model_len > server.longest_model_len:
        text = f"--max-model-len {max_model_len} is above the server's {reported}; leave it out"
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
        api = endpoint.api
        path = pattern.rstrip("*")
        if not (api.sample and path.endswith(api.name)):
            continue
        payload = encode(model | api.sample)
        verdict = await gate.verdict_on(gate.route("POST", path), Request(payload))
        if not verdict.count:
            failures[verdict.summary()["message"]].append(path)
            continue
        try:
            answer = await gate.site.client.call(
                endpoint.identity.origin, path, payload, timeout=_REQUEST_SECONDS
            )
        except Refusal as refusal:
            return Diagnosis("FAIL", "request", refusal.message)
        if answer.status == 200:
            return _compare_usage(gate, path, verdict.count, usage_in(answer.body, api))
        if answer.status in (401, 403):
            text = f"{path} answered {answer.status}; check --upstream-api-key"
            return Diagnosis("FAIL", "request", text)
        failures[answer.summary].append(path)
    reasons = "; ".join(f"{', '.join(paths)}: {why}" for why, paths in failures.items())
    return Diagnosis("FAIL", "request", f"no tiny request ran: {reasons}")


def _compare_usage(gate: Gate, path: str, count: Count, usage: int | None) -> Diagnosis:
    text = f"{path} reported {usage} tokens for a request counted at {count.total}"
    if not isinstance(audit(count, usage), Short | Over):
        return Diagnosis("ok", "request", text)
    text += "; check --tokenizer and --vllm"
    # The operator may have said that this server reports its usage in a way of its own.
    if gate.policy.settings.on_count_mismatch == "warn":
        return Diagnosis("note", "request", text)
    return Diagnosis("FAIL", "request", text)
