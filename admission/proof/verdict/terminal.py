"""A report as lines for a terminal. The checks and the verdict come last, where the eye is."""

from collections.abc import Iterator, Sequence

from admission.proof.ledger.prompts import Outcome
from admission.proof.verdict import sizes
from admission.proof.verdict.checks import OUTCOMES_IN_WORDS
from admission.proof.verdict.report import (
    Report,
    describe_fate,
    describe_refusal,
    describe_settings,
)
from admission.proof.verdict.rows import Row
from admission.proof.verdict.words import counted
from admission.runtime.logs import printable

_MOST_LISTED = 20


def lines(report: Report) -> list[str]:
    """Give a report's lines, with nothing in them that a terminal would act on."""
    return [printable(line) for line in _lines(report)]


def _lines(report: Report) -> Iterator[str]:
    for settings in report.ledger.settings:
        yield describe_settings(settings)
    requests = counted(report.ledger.requests, "request")
    yield f"The ledger holds {requests}. The prompts for the models under test were:"
    for outcome, prompts in report.tally.items():
        if prompts or outcome is Outcome.WHOLE:
            yield f"{prompts:>11,}  {OUTCOMES_IN_WORDS[outcome]}"
    for title, bins in report.histograms:
        yield from ("", f"{title}:", *sizes.drawn(bins))
    if report.sizes:
        yield sizes.in_words(report.sizes)

    rows = report.comparison.rows if report.comparison else []
    names_models = len(report.evidence.models) > 1
    spoilt = [_describe(row, names_models) for row in rows if row.is_spoilt]
    refusals = [describe_refusal(refused) for refused in report.refusals]
    yield from _listing("Runs", report.each_run)
    yield from _listing("Missing lines", report.evidence.gaps)
    yield from _listing("Refused, with the furthest over first", refusals)
    yield from _listing("Spoilt records", spoilt)
    yield from _listing("Warnings", report.warnings)

    yield ""
    for name, status, sentence in report.checks:
        yield f"{status:<13}{name:<10}{sentence}"
    yield ""
    yield report.verdict


def _listing(title: str, entries: Sequence[str]) -> Iterator[str]:
    if not entries:
        return
    yield ""
    yield f"{title}:"
    for entry in entries[:_MOST_LISTED]:
        yield f"  {entry}"
    if len(entries) > _MOST_LISTED:
        yield f"  and {len(entries) - _MOST_LISTED:,} more, which --html and --json list"


def _describe(row: Row, names_the_model: bool) -> str:
    name = str(row.id)[:200]
    if names_the_model:
        name += f", for {row.model}"
    if row.has_failed:
        return f"{name}: {describe_fate(row)}"
    return f"{name}: {counted(row.stopped_unasked, 'answer')} stopped short"
