"""`admission-proxy check`: judge a file of requests, in order, without running any."""

import asyncio
from collections import deque

from admission.commands.report import Judged, Report
from admission.commands.requestfile import open_requests, read_item
from admission.counting.prompts import Caller
from admission.dialects.routes import OTHER, DecisionRoute, Route, UnguardedRoute, VllmRoute
from admission.errors import BadSetting, Code, Refusal
from admission.gate import Gate, Verdict
from admission.monitor import Monitor
from admission.startup import Setup

_LINES_AT_ONCE = 16


async def check(setup: Setup, name: str, path: str | None, *, as_json: bool) -> int:
    if path and not isinstance(setup.router.match("POST", path), VllmRoute | DecisionRoute):
        raise BadSetting(f"--route: {path} is not a counted route (a decision route needs --shim)")
    async with setup.client() as client:
        with open_requests(name) as requests:
            # The readiness probe is a real decision, and this command leaves the GPU alone.
            monitor = Monitor(setup, client, probe_shim=False)
            await monitor.refresh()
            gate = monitor.gate
            if monitor.problem or not gate:
                raise BadSetting(f"cannot count: {monitor.problem}")
            pending: deque[asyncio.Task[Judged]] = deque()
            with Report(gate.limits.cap, requests, as_json=as_json) as report:
                try:
                    for number, line in requests.lines(setup.settings.max_body_bytes):
                        pending.append(asyncio.create_task(_judge(setup, gate, number, line, path)))
                        if len(pending) >= _LINES_AT_ONCE:
                            report.add(_usable(await pending.popleft()))
                    while pending:
                        report.add(_usable(await pending.popleft()))
                finally:
                    for task in pending:
                        task.cancel()
    if not report.requests:
        raise BadSetting(f"{name} holds no request; it must have one JSON object on each line")
    report.summarise()
    return 1 if report.refused else 0


async def _judge(
    setup: Setup, gate: Gate, number: int, line: bytes | Refusal, given_path: str | None
) -> Judged:
    try:
        if isinstance(line, Refusal):
            raise line
        item = read_item(line, given_path)
    except Refusal as refusal:
        return Judged(number, None, None, Verdict(refusal=refusal))
    route = setup.router.match("POST", item.path)
    if isinstance(route, VllmRoute | DecisionRoute):
        verdict = await gate.judge(route, item.body, "application/json", Caller())
    else:
        verdict = Verdict(refusal=_why_not_counted(route, item.path))
    return Judged(number, item.path, item.custom_id, verdict)


def _why_not_counted(route: Route, path: str) -> Refusal | None:
    if isinstance(route, UnguardedRoute):
        message = f"The proxy does not count this route, and refuses it. {route.hint}"
        return Refusal(Code.ROUTE_NOT_GUARDED, message.strip())
    if route is OTHER:
        return Refusal(Code.NOT_FOUND, f"{path[:200]!r} is not a route that runs a prompt.")
    return None


def _usable(judged: Judged) -> Judged:
    """A server that fails says nothing about the line, and every later verdict would be as void."""
    refusal = judged.verdict.refusal
    if refusal and not refusal.blames_client:
        raise BadSetting(f"stopped at line {judged.line}: {refusal.message}")
    return judged
