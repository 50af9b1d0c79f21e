"""Find the records of a data set that a run never had answered whole."""

from collections.abc import Awaitable, Callable
from functools import partial

from admission import workers
from admission.backends.calls import TooLongToCount
from admission.backends.probe import Site
from admission.backends.vllm.remote import RemoteTokenizer
from admission.commands.checkoutput import IgnoredFields
from admission.config.settings import Settings
from admission.core.errors import BadSetting, Refusal
from admission.core.job import Caller
from admission.datasets.datafile import open_data
from admission.datasets.records import Reading, Record
from admission.gate import open_gate
from admission.ledger import fingerprint
from admission.ledger.findings import Comparison
from admission.ledger.outcomes import Outcomes
from admission.tokenizer.prompts import Text

Tokenize = Callable[[Text], Awaitable[list[int]]]

_NO_TOKENIZER = (
    "Some prompts were sent as token ids, which cannot be matched with text unless --tokenizer "
    "or --upstream is given."
)


async def compare(settings: Settings, name: str, reading: Reading, run: Outcomes) -> Comparison:
    found, ignored = Comparison(), IgnoredFields()
    unreadable: list[Record] = []
    async with open_gate(settings, may_run=False) as gate:
        tokenize = _tokenizer_of(gate.site)
        with open_data(name, settings.max_body_bytes) as data:
            for record in (reading.record(*row) for row in data.rows()):
                found.records += 1
                ignored.add(record)
                unreadable += [record] if record.fault and not unreadable else []
                if not await _arrived(record, run, tokenize):
                    found.missing.append(record.number if record.id is None else record.id)
    if not found.records:
        raise BadSetting(f"{name} holds no record")
    found.warnings += ignored.warnings()
    for record in unreadable:
        assert record.fault
        found.warnings.append(
            f"Line {record.number} of {name} makes no request: {record.fault.message}"
        )
    if found.missing and run.has_token_ids and not tokenize:
        found.warnings.append(_NO_TOKENIZER)
    return found


def _tokenizer_of(site: Site) -> Tokenize | None:
    """A server is asked only if one was named."""
    if local := site.tokenizer:
        return lambda text: workers.run(len(text.text), partial(local.ids, text))
    if site.settings.vllm or site.settings.source_of("upstream") != "default":
        return partial(RemoteTokenizer(site.client, site.engine).ids, caller=Caller())
    return None


async def _arrived(record: Record, run: Outcomes, tokenize: Tokenize | None) -> bool:
    if record.body is None:
        return False
    prints = fingerprint.fingerprints(record.body, record.content)
    if prints and all(map(run.is_whole, prints)):
        return True
    text = fingerprint.plain_text(record.body, record.content)
    if text is None or not (run.has_token_ids and tokenize):
        return False
    try:
        forms = [await tokenize(Text(text, special)) for special in (False, True)]
    except TooLongToCount:
        return False
    except Refusal as refusal:
        if refusal.blames_client:
            return False
        raise BadSetting(
            f"cannot tokenize the records: {refusal.message}; pass --tokenizer"
        ) from None
    return any(run.is_whole(fingerprint.of_ids(ids)) for ids in forms)
