"""A report as one page of HTML that needs no other file and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from admission import __version__
from admission.proof.verdict import sizes
from admission.proof.verdict.checks import OUTCOMES_IN_WORDS
from admission.proof.verdict.report import (
    Report,
    describe_fate,
    describe_refusal,
    describe_settings,
)
from admission.runtime.logs import printable


def page(report: Report, ledger_digests: dict[str, str]) -> str:
    """Make the page. The rows that need a look come first."""
    jinja = Environment(
        loader=PackageLoader("admission.proof.verdict", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
        finalize=_as_text,
    )
    jinja.filters["refusal"] = describe_refusal
    jinja.filters["settings"] = describe_settings
    jinja.filters["fate"] = describe_fate
    jinja.filters["grouped"] = "{:,}".format
    jinja.filters["with_code"] = _with_code
    rows = report.comparison.rows if report.comparison else []
    html = jinja.get_template("page.html").render(
        report=report,
        rows=sorted(rows, key=lambda row: not row.is_spoilt),
        ledger_digests=ledger_digests,
        outcomes_in_words=OUTCOMES_IN_WORDS,
        sizes_in_words=sizes.in_words(report.sizes),
        version=__version__,
    )
    return html + "\n"


def _as_text(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))


def _with_code(sentence: str) -> Markup:
    """Set what stands between backticks as code."""
    html = Markup()
    for index, piece in enumerate(printable(sentence).split("`")):
        is_code = index % 2 == 1
        html += Markup("<code>{}</code>").format(piece) if is_code else piece
    return html
