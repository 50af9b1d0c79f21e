"""`admission-proxy check`: judge every record of a data set, in order, without answering any."""

import asyncio
from collections import deque
from collections.abc import Iterable

from admission.apis.common import OTHER
from admission.backends.offline import without_a_server
from admission.commands.checkoutput import CheckOutput
from admission.config.settings import Settings
from admission.core.errors import BadSetting, Code, Refusal, invalid
from admission.core.job import Caller
from admission.core.jsonbody import encode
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
    """Judge the data set in the file `name`, and give the exit status."""
    if offline and settings.tokenizer in (None, "auto"):
        raise BadSetting("--offline needs --tokenizer, since there is no server to count")
    async with open_gate(settings, may_run=False) as gate:
        with open_data(name, settings.max_body_bytes, reading.layout) as data:
            await _prepare(gate, reading, offline=offline)
            cap, _ = gate.policy.caps()
            output = CheckOutput(cap, data, as_json=as_json)
            records = (reading.record(number, row) for number, row in data.rows())
            with output.progress:
                await _judge_in_order(gate, records, model, output)
    if not output.readable_lines:
        raise BadSetting(f"{name} holds no request that could be read")
    output.summarise()
    return 1 if output.refused else 0


async def _judge_in_order(
    gate: Gate, records: Iterable[Record], model: str | None, output: CheckOutput
) -> None:
    """Judge a few records at once, and put out each verdict in its turn."""
    pending: deque[tuple[Record, asyncio.Task[Verdict]]] = deque()

    async def put_out_the_oldest() -> None:
        record, task = pending.popleft()
        verdict = await task
        # A server that fails says nothing about the line, and every later verdict would be as void.
        if verdict.refusal and not verdict.refusal.blames_client:
            raise BadSetting(f"stopped at line {record.number}: {verdict.refusal.message}")
        output.add(record, verdict)

    try:
        for record in records:
            pending.append((record, asyncio.create_task(_judge(gate, record, model))))
            if len(pending) >= _RECORDS_AT_ONCE:
                await put_out_the_oldest()
        while pending:
            await put_out_the_oldest()
    finally:
        for _, task in pending:
            task.cancel()


async def _prepare(gate: Gate, reading: Reading, *, offline: bool) -> None:
    if offline:
        gate.watch.apply(without_a_server(gate.site))
    else:
        await gate.watch.look()
    if reason := gate.watch.state.reason:
        raise BadSetting(f"cannot count: {reason}")
    if reading.route and gate.route("POST", reading.route).endpoint is None:
        raise BadSetting(f"--route: {reading.route} is not a counted route on this server")


async def _judge(gate: Gate, record: Record, model: str | None) -> Verdict:
    if record.fault:
        return Verdict(record.fault)
    assert record.path is not None and record.body is not None
    route = gate.route("POST", record.path)
    if route.api is OTHER or not route.api.runs_prompts:
        message = f"{record.path[:200]!r} is not a route that runs a prompt."
        return Verdict(Refusal(Code.NOT_FOUND, message))

    body = record.body
    if model:
        body = body | {"model": model}
    elif not body.get("model"):
        if len(route.server.models) > 1 and not route.server.model_len:
            message = "The row names no model, and the server has several; choose with --model."
            return Verdict(invalid(message))
        body = body | route.server.first_model

    caller = Caller(needs_true_size=True)
    with caller.lifetime:
        return await gate.verdict_on(route, Request(encode(body), caller=caller))
