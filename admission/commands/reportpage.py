"""A report as one page of HTML that needs no other file and runs no script."""

from collections.abc import Iterable
from html import escape

from admission import __version__
from admission.commands import sizes
from admission.commands.findings import LABELS, Findings, describe_refusal, describe_settings

_MOST_LISTED = 200
_STYLE = """
:root { color-scheme: light dark; --good: #1a7f37; --bad: #cf222e; --bar: #2f6fde; }
@media (prefers-color-scheme: dark) { :root { --good: #3fb950; --bad: #ff7b72; --bar: #58a6ff; } }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 46rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.75rem; margin-bottom: 0; }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
li, p { overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th { font-weight: normal; text-align: left; }
td { text-align: right; padding-left: .75rem; white-space: nowrap; }
.counts tr { border-bottom: 1px solid #8884; }
.counts th { padding: .3rem 0; }
.bars th { white-space: nowrap; text-align: right; }
.bars td:last-child { width: 100%; }
.bars svg { display: block; width: 100%; height: 1rem; fill: var(--bar); }
.good { color: var(--good); }
.bad { color: var(--bad); }
.bars .bad svg { fill: var(--bad); }
footer { margin-top: 2rem; font-size: .85rem; opacity: .75; }
"""


def page(findings: Findings) -> str:
    title, _, detail = findings.verdict.partition(": ")
    run, missing = findings.run, findings.against.missing if findings.against else []
    period = (
        f" from {_moment(run.first_time)} to {_moment(run.last_time)} UTC" if run.requests else ""
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style>",
        f'<h1 class="{"good" if findings.is_whole else "bad"}">{escape(title)}</h1>',
        f"<p>{escape(detail[0].upper() + detail[1:])}</p>",
        "<p>A prompt was answered whole if it was counted before it was sent, it fitted the "
        "server's limits, its answer came to an end, and no bill contradicted the count.</p>",
        _listing("Warnings", findings.warnings),
        _counts(findings),
        _histogram(findings) if findings.sizes else "",
        _listing(
            "Refusals, with the furthest over first", map(describe_refusal, findings.refusals)
        ),
        _listing("Records that never arrived whole", (str(one)[:200] for one in missing)),
        _listing("The set-up", map(describe_settings, run.settings)),
        f"<footer>admission-proxy {__version__} made this page from a ledger of "
        f"{run.requests:,} requests{escape(period)}.</footer></html>",
    ]
    return "\n".join(filter(None, parts)) + "\n"


def _counts(findings: Findings) -> str:
    rows = [(LABELS[name], n, bool(n) and name != "whole") for name, n in findings.tally.items()]
    rows.append(
        ("Answers that stopped at their output limit", findings.run.hit_output_limit, False)
    )
    cells = (f"{_row(bad)}<th>{escape(label)}<td>{count:,}" for label, count, bad in rows)
    return f'<h2>What became of the prompts</h2><table class="counts">{"".join(cells)}</table>'


def _histogram(findings: Findings) -> str:
    limit, name = findings.scale
    bins = sizes.histogram(findings.sizes, limit)
    most = max(one.prompts for one in bins)
    rows = (
        f"{_row(is_over and count > 0)}<th>{label}<td>{count:,}<td><svg>"
        f'<rect height="100%" width="{max(100 * count / most, 0.5) if count else 0:.1f}%"/></svg>'
        for label, count, is_over in bins
    )
    return (
        f"<h2>Prompt sizes against {escape(name)}, {limit} tokens</h2>"
        f'<table class="bars">{"".join(rows)}</table><p>{sizes.in_words(findings.sizes)}</p>'
    )


def _listing(heading: str, entries: Iterable[str]) -> str:
    listed = list(entries)
    more = [f"and {len(listed) - _MOST_LISTED:,} more"] if len(listed) > _MOST_LISTED else []
    items = "".join(f"<li>{escape(entry)}" for entry in listed[:_MOST_LISTED] + more)
    return f"<h2>{heading}</h2><ul>{items}</ul>" if listed else ""


def _row(is_bad: bool) -> str:
    return '<tr class="bad">' if is_bad else "<tr>"


def _moment(time: str) -> str:
    return time[:19].replace("T", " ")
