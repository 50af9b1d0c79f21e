"""`admission-proxy run`: run a command through the proxy, and report on what it sent."""

import asyncio
import json
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from admission.commands import report
from admission.commands.against import compare, record_search_for, rows_of
from admission.commands.agents import seat_agent
from admission.commands.child import Child
from admission.config.settings import Settings
from admission.core.errors import BadSetting
from admission.core.states import Up
from admission.gate.gate import Gate, open_gate
from admission.proof.datasets.records import Reading
from admission.proof.ledger.comparison import Comparison
from admission.proof.ledger.findings import Report
from admission.proof.ledger.format import VERSION, CommandLine
from admission.proof.ledger.outcomes import Outcomes
from admission.proof.ledger.writer import Writer
from admission.runtime import logs
from admission.server.app import App
from admission.server.lifecycle import serving

_READY_SECONDS = 15
# A flag's name, without any value that is joined to it.
_FLAG = re.compile(r"--[a-z][a-z0-9_-]{0,40}(?==|$)|-[A-Za-z]")


@dataclass(frozen=True)
class Plan:
    """What `run` was asked to do, beyond the settings."""

    command: Sequence[str]
    against: Sequence[str]
    reading: Reading
    html: str | None
    json: str | None
    model: str | None


async def run(settings: Settings, plan: Plan) -> int:
    """Run the command, report on it, and give the exit status."""
    _check_plan(settings, plan)
    record_search = None
    if plan.reading.fields:
        record_search = record_search_for(plan.against, plan.reading, settings.max_body_bytes)
    folder = Path(tempfile.mkdtemp(prefix="admission-run-"))
    ledger = settings.ledger or folder / "ledger.jsonl"
    log = folder / "proxy.log"
    with logs.to_file(log):
        async with open_gate(settings) as gate:
            await _wait_until_ready(gate)
            gate.configure(settings.model_copy(update={"ledger": ledger}))
            app = App(gate, record_search)
            assert app.pipeline.bookkeeper
            app.pipeline.bookkeeper.commands = 1
            async with serving(app) as url:
                child = Child.through(url, plan.command, settings)
                if settings.agent:
                    child = await seat_agent(gate, child, url, plan.model)
                _say(f"The proxy is at {url}. Its ledger is {ledger}, and its log is {log}.")
                status = await child.run()
            findings = await _conclude(gate, plan, ledger, status)
    if settings.agent:
        _say(_summary(findings, Path(plan.command[0]).name, status))
    else:
        print("", *report.lines(findings), sep="\n")
    if plan.html:
        report.write_page(plan.html, findings, [str(ledger)], _without_values(plan.command))
    if plan.json:
        report.write(plan.json, json.dumps(findings.as_json()) + "\n")
    if settings.agent:
        return status
    return 0 if findings.is_whole else 1


def _check_plan(settings: Settings, plan: Plan) -> None:
    """Raise now for whatever can fail, and not after a run of hours."""
    if not plan.command:
        raise BadSetting("give the command after --, as in: admission-proxy run -- python eval.py")
    ledger = settings.ledger
    if ledger and ledger.exists():
        is_empty_file = ledger.is_file() and ledger.stat().st_size == 0
        if not is_empty_file:
            raise BadSetting(f"--ledger: {ledger} exists, and a run needs a new file")
    report.check_outputs([plan.html, plan.json], [*plan.against, str(ledger)])
    if plan.reading.makes_text and not plan.against:
        raise BadSetting("--field, --template, --jinja and --questions need data in --against")
    if plan.reading.makes_text and not plan.reading.fields:
        for name in plan.against:
            _check_template_on(name, plan.reading, settings.max_body_bytes)


def _check_template_on(name: str, reading: Reading, most_bytes: int) -> None:
    for number, row in rows_of(name, reading, most_bytes):
        if fault := reading.record(number, row).fault:
            raise BadSetting(f"{name}, line {number}: {fault.message}")


async def _wait_until_ready(gate: Gate) -> None:
    deadline = time.monotonic() + min(_READY_SECONDS, gate.policy.settings.upstream_timeout)
    await gate.watch.look()
    if not isinstance(gate.watch.state, Up):
        _say(f"Waiting for the server: {gate.watch.state.reason}")
    while not isinstance(gate.watch.state, Up):
        if time.monotonic() > deadline:
            raise BadSetting(f"the proxy did not become ready: {gate.watch.state.reason}")
        await asyncio.sleep(0.5)
        await gate.watch.look()


async def _conclude(gate: Gate, plan: Plan, ledger: Path, status: int) -> Report:
    """Make the report. The ledger gets the end of the story, so that `report` agrees with it."""
    run = Outcomes.read([str(ledger)], counts_answers=True)
    compared = None
    try:
        if plan.against:
            compared = await compare(gate.site, plan.against, plan.reading, run)
    except BadSetting as error:
        compared = Comparison(warnings=[f"The run could not be compared with its data: {error}"])
    # The arguments may hold a prompt or a key, and a warning may quote the data.
    line: CommandLine = {
        "version": VERSION,
        "type": "command",
        "run": next(iter(run.runs), ""),
        "program": Path(plan.command[0]).name,
        "status": status,
        "comparison": asdict(replace(compared, warnings=[])) if compared else None,
    }
    with suppress(OSError):  # the line is then missing, which the report says
        Writer(ledger).append(line)
        run.add_command(line)
    return Report.of(run, compared)


def _without_values(command: Sequence[str]) -> str:
    """Give a command's program and the names of its flags. Any other word may be a secret."""
    program, *arguments = command
    words = [Path(program).name]
    for argument in arguments:
        flag = _FLAG.match(argument)
        if flag:
            words.append(flag[0])
        has_a_value = flag is None or flag[0] != argument
        if has_a_value and words[-1] != "...":
            words.append("...")
    return " ".join(words)


def _summary(findings: Report, program: str, status: int) -> str:
    """Sum up an agent's run. A refusal is no failure there: the agent shortens its history."""
    tally = findings.tally
    parts = [f"{tally['whole']:,} prompts were answered whole", f"{tally['refused']:,} refused"]
    if rest := sum(tally.values()) - tally["whole"] - tally["refused"]:
        parts.append(f"{rest:,} failed or unchecked")
    if stopped := findings.run.hit_written_limit:
        parts.append(f"{stopped:,} stopped at an output limit that the proxy wrote")
    summary = f"{program} exited {status}. {', '.join(parts)}."
    if findings.unread:
        summary += f" The model never saw some of: {', '.join(findings.unread)}."
    return summary


def _say(text: str) -> None:
    print(logs.printable(text), file=sys.stderr, flush=True)
