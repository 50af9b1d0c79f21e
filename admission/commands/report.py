"""`admission-proxy report`: was this run whole?"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from admission.commands.against import compare
from admission.config.settings import Settings
from admission.core.errors import BadSetting
from admission.datasets.records import Reading
from admission.ledger import sizes
from admission.ledger.findings import LABELS, Findings, describe_refusal, describe_settings
from admission.ledger.outcomes import Outcomes
from admission.ledger.page import page
from admission.logs import printable

_MOST_REFUSALS_SHOWN = 20


async def report(
    settings: Settings,
    ledgers: Sequence[str],
    against: str | None,
    reading: Reading,
    *,
    html: str | None,
    as_json: bool,
) -> int:
    run = Outcomes.read(ledgers)
    findings = Findings(run, await compare(settings, against, reading, run) if against else None)
    if html:
        _write_page(Path(html), findings, [name for name in (*ledgers, against) if name])
    for line in [json.dumps(findings.as_json())] if as_json else map(printable, _lines(findings)):
        print(line)
    return 0 if findings.is_whole else 1


def _write_page(path: Path, findings: Findings, inputs: Sequence[str]) -> None:
    if path.resolve() in {Path(name).resolve() for name in inputs}:
        raise BadSetting(f"--html: {path} is one of the files that the report is made from")
    try:
        path.write_text(page(findings), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise BadSetting(f"--html: cannot write {path}: {error.strerror}") from None


def _lines(findings: Findings) -> Iterator[str]:
    yield from map(describe_settings, findings.run.settings)
    yield f"The ledger holds {findings.run.requests:,} requests. Their distinct prompts were:"
    for name, prompts in findings.tally.items():
        yield f"{prompts:>11,}  {LABELS[name]}"
    yield from (f"{label}: {number:,}" for label, number in findings.remarks.items())
    if findings.sizes:
        limit, name = findings.scale
        yield from ("", f"Sizes against {name}, {limit}:")
        yield from sizes.drawn(sizes.histogram(findings.sizes, limit))
        yield sizes.in_words(findings.sizes)
    if findings.refusals:
        yield from ("", "Refused, with the furthest over first:")
        yield from (
            f"  {describe_refusal(one)}" for one in findings.refusals[:_MOST_REFUSALS_SHOWN]
        )
    if findings.against and findings.against.missing:
        yield from ("", "Records that never arrived whole:")
        yield from (f"  {str(one)[:200]}" for one in findings.against.missing)
    yield from ("", *(f"Warning: {warning}" for warning in findings.warnings), findings.verdict)
