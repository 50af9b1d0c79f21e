"""`admission-proxy check`: judge a file of requests, in order, without running any."""

import asyncio
from collections import deque

from admission.backends.base import OTHER
from admission.commands.report import Judged, Report
from admission.commands.requestfile import open_requests, read_item
from admission.config.settings import Settings
from admission.errors import BadSetting, Code, Refusal
from admission.gate import Gate, Request, open_gate
from admission.model import Refuse

_LINES_AT_ONCE = 16


async def check(settings: Settings, name: str, path: str | None, *, as_json: bool) -> int:
    async with open_gate(settings, may_run=False) as gate:
        with open_requests(name) as requests:
            await gate.watch.look()
            if reason := gate.watch.state.reason:
                raise BadSetting(f"cannot count: {reason}")
            if path and gate.route("POST", path).api.read is None:
                raise BadSetting(f"--route: {path} is not a counted route on this server")
            pending: deque[asyncio.Task[Judged]] = deque()
            with Report(gate.rules.caps()[0], requests, as_json=as_json) as report:
                try:
                    for number, line in requests.lines(settings.max_body_bytes):
                        pending.append(asyncio.create_task(_judge(gate, number, line, path)))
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


async def _judge(gate: Gate, number: int, line: bytes | Refusal, given_path: str | None) -> Judged:
    try:
        if isinstance(line, Refusal):
            raise line
        item = read_item(line, given_path)
    except Refusal as refusal:
        return Judged(number, None, None, Refuse(refusal))
    route = gate.route("POST", item.path)
    if route.api is OTHER:
        message = f"{item.path[:200]!r} is not a route that runs a prompt."
        return Judged(number, item.path, item.custom_id, Refuse(Refusal(Code.NOT_FOUND, message)))
    return Judged(number, item.path, item.custom_id, await gate.judge(route, Request(item.body)))


def _usable(judged: Judged) -> Judged:
    """A server that fails says nothing about the line, and every later verdict would be as void."""
    refusal = judged.refusal
    if refusal and not refusal.blames_client:
        raise BadSetting(f"stopped at line {judged.line}: {refusal.message}")
    return judged
