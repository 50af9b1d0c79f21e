"""`admission-proxy check`: judge every record of a data set, in order, without answering any."""

import asyncio
from collections import deque

from admission.apis.common import OTHER
from admission.backends.offline import without_a_server
from admission.commands.checkoutput import CheckOutput
from admission.config.settings import Settings
from admission.core.errors import BadSetting, Code, Refusal, invalid
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.core.server import Server
from admission.core.verdict import Verdict
from admission.gate.gate import Gate, open_gate
from admission.gate.request import Request
from admission.proof.datasets.datafile import open_data
from admission.proof.datasets.records import Reading, Record

_RECORDS_AT_ONCE = 16


async def check(
    settings: Settings,
    name: str,
    reading: Reading,
    *,
    model: str | None,
    offline: bool,
    as_json: bool,
) -> int:
    if offline and settings.tokenizer in (None, "auto"):
        raise BadSetting("--offline needs --tokenizer, since there is no server to count")
    async with open_gate(settings, may_run=False) as gate:
        with open_data(name, settings.max_body_bytes, reading.layout) as data:
            await _prepare(gate, reading, offline=offline)
            pending: deque[asyncio.Task[tuple[Record, Verdict]]] = deque()
            output = CheckOutput(gate.rules.caps()[0], data, as_json=as_json)
            with output.progress:
                try:
                    for row in data.rows():
                        pending.append(
                            asyncio.create_task(_judge(gate, reading.record(*row), model))
                        )
                        if len(pending) >= _RECORDS_AT_ONCE:
                            output.add(*_usable(*await pending.popleft()))
                    while pending:
                        output.add(*_usable(*await pending.popleft()))
                finally:
                    for task in pending:
                        task.cancel()
    if not output.objects:
        raise BadSetting(f"{name} holds no request that could be read")
    output.summarise()
    return 1 if output.refused else 0


async def _prepare(gate: Gate, reading: Reading, *, offline: bool) -> None:
    if offline:
        gate.watch.apply(without_a_server(gate.site))
    else:
        await gate.watch.look()
    if reason := gate.watch.state.reason:
        raise BadSetting(f"cannot count: {reason}")
    if reading.route and gate.route("POST", reading.route).endpoint is None:
        why = "is not a counted route on this server (a decision route needs --shim)"
        raise BadSetting(f"--route: {reading.route} {why}")


async def _judge(gate: Gate, record: Record, model: str | None) -> tuple[Record, Verdict]:
    try:
        if record.fault:
            raise record.fault
        assert record.path is not None and record.body is not None
        route = gate.route("POST", record.path)
        if route.api is OTHER or not route.api.runs_prompts:
            raise Refusal(
                Code.NOT_FOUND, f"{record.path[:200]!r} is not a route that runs a prompt."
            )
        body = encode(record.body | _model_field(record.body, model, route.server))
    except Refusal as refusal:
        return record, Verdict(refusal.detached())
    caller = Caller(needs_true_size=True)
    with caller.lifetime:
        return record, await gate.verdict_on(route, Request(body, caller=caller))


def _model_field(body: JsonObject, given: str | None, server: Server) -> JsonObject:
    if given or body.get("model"):
        return {"model": given} if given else {}
    if len(server.models) > 1 and not server.model_len:
        raise invalid("The row names no model, and the server has several; choose with --model.")
    return server.first_model


def _usable(record: Record, verdict: Verdict) -> tuple[Record, Verdict]:
    """A server that fails says nothing about the line, and every later verdict would be as void."""
    if verdict.refusal and not verdict.refusal.blames_client:
        raise BadSetting(f"stopped at line {record.number}: {verdict.refusal.message}")
    return record, verdict
