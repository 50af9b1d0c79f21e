"""`admission-proxy report`: was this run whole?"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from admission.commands.against import compare, digest_of
from admission.config.settings import Settings
from admission.core.errors import BadSetting
from admission.gate.gate import open_gate
from admission.proof.datasets.records import Reading
from admission.proof.ledger import sizes
from admission.proof.ledger.findings import (
    LABELS,
    Report,
    describe_failure,
    describe_refusal,
    describe_settings,
)
from admission.proof.ledger.outcomes import Outcomes
from admission.proof.ledger.page import page
from admission.runtime.logs import printable

_MOST_REFUSALS_SHOWN = 20


async def report(
    settings: Settings,
    ledgers: Sequence[str],
    against: Sequence[str],
    reading: Reading,
    *,
    html: str | None,
    as_json: bool,
) -> int:
    check_outputs([html], [*ledgers, *against])
    run, compared = Outcomes.read(ledgers, counts_answers=bool(against)), None
    if against:
        async with open_gate(settings, may_run=False) as gate:
            compared = await compare(gate.site, against, reading, run)
    findings = Report.of(run, compared)
    if html:
        write_page(html, findings, ledgers)
    for line in [json.dumps(findings.as_json())] if as_json else lines(findings):
        print(line)
    return 0 if findings.is_whole else 1


def check_outputs(outputs: Sequence[str | None], inputs: Sequence[str]) -> None:
    for path in (Path(name) for name in outputs if name):
        if path.resolve() in {Path(name).resolve() for name in inputs}:
            raise BadSetting(f"{path} is one of the files that the report is made from")
        if path.is_dir() or not path.parent.is_dir():
            raise BadSetting(f"cannot write {path}: it must be a file in a folder that exists")


def write_page(name: str, findings: Report, ledgers: Sequence[str], command: str = "") -> None:
    write(name, page(findings, {one: digest_of(one) for one in ledgers}, command))


def write(name: str, text: str) -> None:
    try:
        Path(name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadSetting(f"cannot write {name}: {error.strerror}") from None


def lines(findings: Report) -> Iterator[str]:
    return map(printable, _lines(findings))


def _lines(findings: Report) -> Iterator[str]:
    yield from map(describe_settings, findings.run.settings)
    yield f"The ledger holds {findings.run.requests:,} requests. Their distinct prompts were:"
    for name, prompts in findings.tally.items():
        yield from [f"{prompts:>11,}  {LABELS[name]}"] if prompts or name == "whole" else ()
    yield from (f"{label}: {number:,}" for label, number in findings.remarks.items())
    for title, bins in findings.histograms:
        yield from ("", f"{title}:", *sizes.drawn(bins))
    yield from [sizes.in_words(findings.sizes)] if findings.sizes else ()
    failures = findings.against.failures if findings.against else []
    for title, entries in (
        ("Runs", findings.each_run),
        (
            "Refused, with the furthest over first",
            list(map(describe_refusal, findings.refusals[:_MOST_REFUSALS_SHOWN])),
        ),
        ("Records that never arrived whole", list(map(describe_failure, failures))),
        ("Missing evidence", findings.gaps),
    ):
        yield from ("", f"{title}:", *(f"  {entry}" for entry in entries)) if entries else ()
    yield from ("", *(f"Warning: {warning}" for warning in findings.warnings), findings.verdict)
