"""`admission-proxy report`: was this run whole?"""

import json
from collections.abc import Sequence
from pathlib import Path

from admission.commands.against import DataReader, digest_of
from admission.config.settings import Settings
from admission.core.errors import BadSetting
from admission.gate.gate import open_gate
from admission.proof.datasets.records import Reading
from admission.proof.ledger.ledger import Ledger, model_name
from admission.proof.verdict import terminal
from admission.proof.verdict.evidence import Evidence
from admission.proof.verdict.page import page
from admission.proof.verdict.report import Report


async def report(
    settings: Settings,
    ledgers: Sequence[str],
    against: Sequence[str],
    reading: Reading,
    *,
    models: Sequence[str],
    html: str | None,
    as_json: bool,
) -> int:
    """Print the report on some ledger files, and give the exit status."""
    check_outputs([html], [*ledgers, *against])
    ledger = Ledger.read(ledgers)
    data_sets = None
    warnings = []
    if against:
        async with open_gate(settings, may_run=False) as gate:
            reader = DataReader(gate.site, reading, ledger)
            data_sets = await reader.read(against)
            warnings = reader.warnings
    evidence = Evidence.of(ledger, data_sets, [model_name(model) for model in models])
    findings = Report(evidence, warnings)
    digests = digests_of(ledgers) if html or as_json else {}
    if html:
        write(html, page(findings, digests))
    if as_json:
        print(json.dumps(findings.as_json(digests)))
    else:
        print(*terminal.lines(findings), sep="\n")
    return 0 if findings.is_whole else 1


def check_outputs(outputs: Sequence[str | None], inputs: Sequence[str]) -> None:
    """Raise unless each output can be written, and is none of the inputs."""
    input_paths = {Path(name).resolve() for name in inputs}
    for path in (Path(name) for name in outputs if name):
        if path.resolve() in input_paths:
            raise BadSetting(f"{path} is one of the files that the report is made from")
        if path.is_dir() or not path.parent.is_dir():
            raise BadSetting(f"cannot write {path}: it must be a file in a folder that exists")


def digests_of(names: Sequence[str]) -> dict[str, str]:
    return {name: digest_of(name) for name in names}


def write(name: str, text: str) -> None:
    try:
        Path(name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadSetting(f"cannot write {name}: {error.strerror}") from None
