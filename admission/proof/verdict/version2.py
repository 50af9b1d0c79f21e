"""The comparison that `run` stored in a ledger of version 2, which lists only what failed."""

from typing import Any

from pydantic import BaseModel, ValidationError

from admission.core.errors import BadSetting
from admission.proof.ledger.ledger import UNNAMED, UNREAD_BODY, Ledger
from admission.proof.verdict.rows import Comparison, Fate, Row


class _Failure(BaseModel):
    id: Any
    outcome: Fate
    share: float | None


class _Stored(BaseModel):
    proves: str
    records: int
    failures: list[_Failure]
    unmatched: int
    digests: dict[str, str]


def comparison_stored_in(ledger: Ledger) -> Comparison | None:
    """Give the stored comparison. Several cannot be joined, so the worst of them stands."""
    stored = {}
    for run in ledger.runs.values():
        if run.command and run.command.get("comparison"):
            try:
                stored[run.name] = _Stored.model_validate(run.command["comparison"])
            except ValidationError:
                raise BadSetting("the ledger's `command` line is damaged") from None
    if not stored:
        return None
    worst = max(stored.values(), key=_badness)
    has_other_runs = any(run.prompts and run.name not in stored for run in ledger.runs.values())
    if has_other_runs and worst.records and not worst.failures:
        return None  # it vouches only for its own run

    # It does not say which prompts had a record, so all but the unread bodies are taken to.
    prompts = ledger.models.get(UNNAMED, {})
    matched = {key for key in prompts if not key.startswith(UNREAD_BODY)}
    return Comparison(
        rows=[Row(None, failure.id, failure.outcome, failure.share) for failure in worst.failures],
        records=worst.records,
        whole_records=worst.records - len(worst.failures),
        is_by_search=worst.proves == "records",
        matched={UNNAMED: matched},
        unmatched_prompts=worst.unmatched,
        digests=worst.digests,
    )


def _badness(comparison: _Stored) -> tuple[bool, int]:
    """A comparison with no records is the worst, and then the one with the most failures."""
    has_no_records = not comparison.records
    return has_no_records, len(comparison.failures)
