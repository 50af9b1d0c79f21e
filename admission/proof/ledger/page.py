"""A report as one page of HTML that needs no other file and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from admission import __version__
from admission.proof.ledger import sizes
from admission.proof.ledger.findings import (
    LABELS,
    Report,
    describe_failure,
    describe_refusal,
    describe_settings,
)
from admission.runtime.logs import printable


def page(findings: Report, ledgers: dict[str, str], command: str) -> str:
    """`ledgers` has the digest of each by its name."""
    jinja = Environment(
        loader=PackageLoader("admission.proof.ledger", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    jinja.filters |= {"refusal": describe_refusal, "settings": describe_settings}
    jinja.filters |= {"failure": describe_failure, "grouped": "{:,}".format}
    names = {"findings": findings, "labels": LABELS, "sizes": sizes, "version": __version__}
    return jinja.get_template("page.html").render(names, ledgers=ledgers, command=command) + "\n"
