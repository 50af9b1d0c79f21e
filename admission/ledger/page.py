"""A report as one page of HTML that needs no other file and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from admission import __version__
from admission.ledger import sizes
from admission.ledger.findings import LABELS, Findings, describe_refusal, describe_settings


def page(findings: Findings) -> str:
    jinja = Environment(
        loader=PackageLoader("admission.ledger", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    jinja.filters |= {"refusal": describe_refusal, "settings": describe_settings}
    jinja.filters["grouped"] = "{:,}".format
    names = {"findings": findings, "labels": LABELS, "sizes": sizes, "version": __version__}
    return jinja.get_template("page.html").render(names) + "\n"
