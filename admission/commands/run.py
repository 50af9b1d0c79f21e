"""`admission-proxy run`: run a command through the proxy, and report on what it sent."""

import asyncio
import json
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from admission.commands.against import DataReader, record_search_for, rows_of
from admission.commands.agents import seat_agent
from admission.commands.child import Child
from admission.commands.notices import Notices, say
from admission.commands.report import check_outputs, digests_of, write
from admission.config.settings import Settings
from admission.core.errors import BadSetting
from admission.core.states import Up
from admission.gate.gate import Gate, open_gate
from admission.proof.datasets.records import Reading
from admission.proof.ledger.format import VERSION, CommandLine
from admission.proof.ledger.ledger import Ledger, model_name
from admission.proof.ledger.prompts import Outcome
from admission.proof.ledger.writer import Writer
from admission.proof.verdict import expected, terminal
from admission.proof.verdict.evidence import Evidence
from admission.proof.verdict.expected import DataSet
from admission.proof.verdict.page import page
from admission.proof.verdict.report import Report
from admission.proof.verdict.words import counted
from admission.runtime import logs
from admission.server.app import App, Watcher
from admission.server.lifecycle import serving

_READY_SECONDS = 15
# A flag's name, without any value that is joined to it.
_FLAG = re.compile(r"--[a-z][a-z0-9_-]{0,40}(?==|$)|-[A-Za-z]")
# What Inspect puts before the name that a server knows a model by.
_INSPECTS_PROVIDER = re.compile(r"^(openai-api/)?[^/]+/")


@dataclass(frozen=True)
class Plan:
    """What `run` was asked to do, beyond the settings."""

    command: Sequence[str]
    against: Sequence[str]
    reading: Reading
    html: str | None
    json: str | None
    # The models under test, or the one for an agent.
    models: Sequence[str]


async def run(settings: Settings, plan: Plan) -> int:
    """Run the command, report on it, and give the exit status."""
    _check_plan(settings, plan)
    record_search = record_search_for(plan.against, plan.reading, settings.max_body_bytes)
    # An agent has the screen, and shortens its history when it is refused.
    on_refusal = None if settings.agent else Notices(settings.refusal_status).on_refusal
    folder = Path(tempfile.mkdtemp(prefix="admission-run-"))
    ledger = settings.ledger or folder / "ledger.jsonl"
    log = folder / "proxy.log"
    with logs.to_file(log):
        async with open_gate(settings) as gate:
            await _wait_until_ready(gate)
            gate.configure(settings.model_copy(update={"ledger": ledger}))
            async with serving(App(gate, Watcher(record_search, on_refusal))) as url:
                child = Child.through(url, plan.command, settings)
                if settings.agent:
                    model = next(iter(plan.models), None)
                    child = await seat_agent(gate, child, url, model, folder)
                say(f"The proxy is at {url}. Its ledger is {ledger}, and its log is {log}.")
                status = await child.run()
            report = await _conclude(gate, plan, ledger, status)

    program = Path(plan.command[0]).name
    if settings.agent:
        say(_summary_for_an_agent(report, program, status))
    else:
        print("", *terminal.lines(report), sep="\n", flush=True)
    digests = digests_of([str(ledger)]) if plan.html or plan.json else {}
    if plan.html:
        write(plan.html, page(report, digests))
    if plan.json:
        write(plan.json, json.dumps(report.as_json(digests)) + "\n")
    if settings.agent:
        return status
    return _exit_status(report, program, status)


def _exit_status(report: Report, program: str, status: int) -> int:
    """The proof and the command must both be good. It says which was not."""
    if report.is_whole and status == 0:
        return 0
    if report.is_whole:
        say(f"Exiting 1: the run was whole, but {program} exited {status}.")
    elif status == 0:
        say(f"Exiting 1: {program} succeeded, but the run was not whole.")
    else:
        say(f"Exiting 1: the run was not whole, and {program} exited {status}.")
    return 1


def _check_plan(settings: Settings, plan: Plan) -> None:
    """Raise now for whatever can fail, and not after a run of hours."""
    if not plan.command:
        raise BadSetting("give the command after --, as in: admission-proxy run -- python eval.py")
    ledger = settings.ledger
    if ledger and ledger.exists():
        is_empty_file = ledger.is_file() and ledger.stat().st_size == 0
        if not is_empty_file:
            raise BadSetting(f"--ledger: {ledger} exists, and a run needs a new file")
    check_outputs([plan.html, plan.json], [*plan.against, str(ledger)])
    if settings.agent and len(plan.models) > 1:
        raise BadSetting("--model: an agent uses one model")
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
        say(f"Waiting for the server: {gate.watch.state.reason}")
    while not isinstance(gate.watch.state, Up):
        if time.monotonic() > deadline:
            raise BadSetting(f"the proxy did not become ready: {gate.watch.state.reason}")
        await asyncio.sleep(0.5)
        await gate.watch.look()


async def _conclude(gate: Gate, plan: Plan, path: Path, status: int) -> Report:
    """Make the report. The ledger gets the end of the story, so that `report` agrees with it."""
    ledger = Ledger.read([str(path)])
    data_sets: list[DataSet] | None = None
    reader = DataReader(gate.site, plan.reading, ledger)
    try:
        if plan.against:
            data_sets = await reader.read(plan.against)
    except BadSetting as error:
        data_sets = []
        reader.warnings.append(f"The run could not be compared with its data: {error}")
    # The arguments may hold a prompt or a key, and a warning may quote the data.
    line: CommandLine = {
        "version": VERSION,
        "type": "command",
        "run": next(iter(ledger.runs), ""),
        "program": Path(plan.command[0]).name,
        "flags": _names_of_flags(plan.command[1:]),
        "status": status,
        "under_test": [model_name(model) for model in plan.models],
        "expected": _models_of_inspect(plan.command),
        "data": None if data_sets is None else expected.stored(data_sets),
    }
    with suppress(OSError):  # the line is then missing, which the report says
        Writer(path).append(line)
        ledger.add(line)
    return Report(Evidence.of(ledger, data_sets, line["under_test"]), reader.warnings)


def _names_of_flags(arguments: Sequence[str]) -> str:
    """Give the names of a command's flags. Any other word may be a secret."""
    words: list[str] = []
    for argument in arguments:
        flag = _FLAG.match(argument)
        if flag:
            words.append(flag[0])
        has_a_value = flag is None or flag[0] != argument
        if has_a_value and words[-1:] != ["..."]:
            words.append("...")
    return " ".join(words)


def _models_of_inspect(command: Sequence[str]) -> list[str]:
    """Name the models that an Inspect command tests. They may go around the proxy, unseen."""
    if Path(command[0]).stem != "inspect":
        return []
    words = [part for word in command for part in word.split("=", 1)]
    models = []
    for flag, value in pairwise(words):
        if flag == "--model":
            models += [_INSPECTS_PROVIDER.sub("", name.strip()) for name in value.split(",")]
    return [model_name(model) for model in models]


def _summary_for_an_agent(report: Report, program: str, status: int) -> str:
    """Sum up an agent's run. A refusal is no failure there: the agent shortens its history."""
    if not any(report.tally.values()):
        return (
            f"{program} exited {status}. Warning: no prompt came through the proxy, so nothing "
            "was guarded. If it got answers, its own settings send it to another address."
        )
    whole = report.tally[Outcome.WHOLE]
    refused = report.tally[Outcome.REFUSED]
    parts = [f"The server read {counted(whole, 'prompt')} whole", f"{refused:,} were refused"]
    if rest := sum(report.tally.values()) - whole - refused:
        parts.append(f"{rest:,} failed or went unchecked")
    if stopped := report.stopped_by_proxy:
        parts.append(f"{stopped:,} stopped at an output limit that the proxy wrote")
    summary = f"{program} exited {status}. {'; '.join(parts)}."
    if report.unread:
        summary += f" The model never saw some of: {', '.join(report.unread)}."
    return summary
