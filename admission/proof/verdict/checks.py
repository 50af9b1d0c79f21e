"""The verdict is a list of checks, and a run is whole only if none of them has failed.

    ledger     No line is missing.
    finished   Each `run` came to its end.
    models     Each model under test was sent prompts, and the server has it.
    prompts    The server read each prompt whole.
    records    Each record reached each model whole, so the client cut or skipped none.
    answers    No answer stopped at a limit that the client did not set.

A check that lacks its evidence is `not_checked`, and says what is missing. Each check is one
function of the `Evidence`, and gives one sentence. The command's exit status is no part of this.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from admission.proof.ledger.ledger import UNNAMED
from admission.proof.ledger.prompts import Outcome
from admission.proof.verdict.evidence import Evidence
from admission.proof.verdict.rows import FATES_IN_WORDS, Fate
from admission.proof.verdict.words import counted, listed


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_CHECKED = "not_checked"


class Check(NamedTuple):
    name: str
    status: Status
    sentence: str


_Result = tuple[Status, str]

OUTCOMES_IN_WORDS = {
    Outcome.WHOLE: "read whole",
    Outcome.UNCHECKED: "answered on an inexact count, with no usage to confirm it",
    Outcome.REFUSED: "refused",
    Outcome.UNANSWERED: "never answered",
    Outcome.SHADOWED: "forwarded under --shadow in spite of a refusal",
    Outcome.UNCOUNTED: "forwarded with no count",
    Outcome.MISMATCHED: "reported by the server at another size than was counted",
}


def _ledger(evidence: Evidence) -> _Result:
    if not evidence.gaps:
        return Status.PASSED, "No line of the ledger is missing."
    return Status.FAILED, evidence.gaps[0]


def _finished(evidence: Evidence) -> _Result:
    runs = evidence.ledger.runs.values()
    killed = listed(run.name for run in runs if run.was_killed)
    if killed and evidence.is_a_union:
        return Status.NOT_CHECKED, f"Run {killed} was killed, so the records alone decide."
    if killed:
        return Status.FAILED, f"Run {killed} was killed, or is still going."
    if any(run.end is None for run in runs):
        return Status.NOT_CHECKED, "The ledger is open, so it is judged as far as it goes."
    return Status.PASSED, "The proxy closed its ledger."


def _models(evidence: Evidence) -> _Result:
    ledger = evidence.ledger
    if not ledger.requests:
        return Status.FAILED, "The ledger holds no request."
    if evidence.models == [UNNAMED]:
        return Status.NOT_CHECKED, "The ledger names no model, so all are taken for one."
    unseen = [model for model in evidence.models if model not in ledger.models]
    if unseen:
        seen = _names(model for model in ledger.models if model != UNNAMED)
        return Status.FAILED, f"No request for {_names(unseen)} came through, only for {seen}."
    lacking = [model for model in evidence.models if is_lacking(evidence, model)]
    if lacking:
        return Status.FAILED, lacks_a_model(lacking)
    names = _names(evidence.models)
    if len(evidence.models) == 1 or evidence.models_were_named:
        return Status.PASSED, f"This verdict is for {names}."
    return Status.PASSED, f"Each of {names} must be whole, unless --model names those under test."


def _prompts(evidence: Evidence) -> _Result:
    if not evidence.prompts:
        return Status.NOT_CHECKED, "No prompt came."
    failures = Counter(evidence.tally)
    del failures[Outcome.WHOLE]
    # No answer came of these, and the records show that none was needed.
    excused = {Outcome.UNANSWERED}
    if evidence.is_a_union:
        excused.add(Outcome.REFUSED)
    of_no_record = [prompt.outcome for prompt in evidence.prompts_of_no_record()]
    failures -= Counter(outcome for outcome in of_no_record if outcome in excused)

    whole = evidence.tally[Outcome.WHOLE]
    sentence = f"The server read {whole:,} of {counted(len(evidence.prompts), 'distinct prompt')}"
    if failures:
        reasons = [f"{count:,} {OUTCOMES_IN_WORDS[outcome]}" for outcome, count in failures.items()]
        return Status.FAILED, f"{sentence} whole, with {listed(reasons)}."
    if whole < len(evidence.prompts):
        return Status.PASSED, f"{sentence} whole, and the others belong to no record."
    return Status.PASSED, f"{sentence} whole."


def _records(evidence: Evidence) -> _Result:
    comparison = evidence.comparison
    if comparison is None:
        return Status.NOT_CHECKED, "Cuts made by the client were not looked for; give --against."
    if not comparison.records:
        return Status.FAILED, "The run could not be compared with its data."
    whole = f"{comparison.whole_records:,} of {counted(comparison.records, 'record')} arrived whole"
    if failures := comparison.failures:
        fates = Counter(row.outcome for row in failures)
        reasons = listed(f"{count:,} {FATES_IN_WORDS[fate]}" for fate, count in fates.items())
        if len(evidence.models) > 1:
            reasons += f" for {_names(dict.fromkeys(str(row.model) for row in failures))}"
        return Status.FAILED, f"{whole}: {reasons}."
    if any(row.outcome is Fate.IN_CHUNKS for row in comparison.rows):
        why = "the others were embedded in chunks, of which only the first and the last are found"
        return Status.NOT_CHECKED, f"{whole}, and {why}."
    if comparison.is_by_search:
        proved = _names(sorted(comparison.fields)) or "the records"
        return (
            Status.PASSED,
            f"{whole}, which proves {proved}. Any text around that was not compared.",
        )
    return Status.PASSED, f"{whole}, with all that their prompts hold."


def _answers(evidence: Evidence) -> _Result:
    stopped = sum(prompt.stopped_unasked for prompt in evidence.prompts)
    # Nobody reads the answer to a warm-up.
    stopped -= sum(prompt.stopped_unasked for prompt in evidence.prompts_of_no_record())
    if stopped:
        what = f"{counted(stopped, 'answer')} stopped at a limit that the client did not set"
        return Status.FAILED, f"{what}, so set `max_tokens`, or leave more room."
    if not any(prompt.answers for prompt in evidence.prompts):
        return Status.NOT_CHECKED, "No answer was generated."
    return Status.PASSED, "No answer stopped at a limit that the client did not set."


_CHECKS: dict[str, Callable[[Evidence], _Result]] = {
    "ledger": _ledger,
    "finished": _finished,
    "models": _models,
    "prompts": _prompts,
    "records": _records,
    "answers": _answers,
}


def run_checks(evidence: Evidence) -> list[Check]:
    """Make the verdict."""
    return [Check(name, *check(evidence)) for name, check in _CHECKS.items()]


def is_lacking(evidence: Evidence, model: str) -> bool:
    """Whether the server answered 404 for a model, and never read a prompt for it."""
    if model not in evidence.ledger.not_found:
        return False
    return not any(prompt.times_whole for prompt in evidence.ledger.models[model].values())


def lacks_a_model(models: Iterable[str]) -> str:
    """Say that the server lacks some models, and what that usually means."""
    return f"The server has no model {_names(models)}, and a hosted judge needs its own address."


def _names(names: Iterable[str]) -> str:
    return listed(f"`{name[:80]}`" for name in names)
