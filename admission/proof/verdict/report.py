"""The report on a run: its checks, and the figures around them, for all three outputs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from admission import __version__
from admission.core.jsonbody import JsonObject
from admission.proof.ledger.ledger import UNNAMED, Ledger, RefusedRequest
from admission.proof.ledger.prompts import Outcome
from admission.proof.verdict import sizes
from admission.proof.verdict.checks import (
    OUTCOMES_IN_WORDS,
    Check,
    Status,
    is_lacking,
    lacks_a_model,
    run_checks,
)
from admission.proof.verdict.evidence import Evidence
from admission.proof.verdict.rows import FATES_IN_WORDS, Comparison, Fate, Row
from admission.proof.verdict.sizes import Bin
from admission.proof.verdict.words import counted, listed


@dataclass(frozen=True)
class Report:
    evidence: Evidence
    # What was noticed as the data was read.
    warnings_on_data: Sequence[str] = ()

    @property
    def ledger(self) -> Ledger:
        return self.evidence.ledger

    @property
    def comparison(self) -> Comparison | None:
        return self.evidence.comparison

    @cached_property
    def checks(self) -> list[Check]:
        return run_checks(self.evidence)

    @property
    def is_whole(self) -> bool:
        return not any(check.status is Status.FAILED for check in self.checks)

    @property
    def title(self) -> str:
        return "This run was whole" if self.is_whole else "This run was not whole"

    @property
    def summary(self) -> str:
        """Say how much was read whole, or which checks failed."""
        failed = [f"`{check.name}`" for check in self.checks if check.status is Status.FAILED]
        if failed:
            checks = "check" if len(failed) == 1 else "checks"
            return f"it failed the {checks} {listed(failed)}"
        if self.comparison:
            records = self.comparison.records + self.comparison.left_out_records
            return f"the server read {self.comparison.whole_records:,} of {records:,} records whole"
        return f"the server read {counted(len(self.evidence.prompts), 'distinct prompt')} whole"

    @cached_property
    def remarks(self) -> list[str]:
        """What a reader must know beside the checks. None of it spoils the proof."""
        return [*self._remarks_on_answers(), *self._remarks_on_the_run()]

    @property
    def verdict(self) -> str:
        return " ".join([f"{self.title}: {self.summary}.", *self.remarks])

    def _remarks_on_answers(self) -> Iterator[str]:
        prompts = self.evidence.prompts
        if stopped := sum(prompt.stopped_by_client for prompt in prompts):
            answers = counted(sum(prompt.answers for prompt in prompts), "answer")
            yield f"{stopped:,} of {answers} stopped at the client's own output limit."
        if fewer := _with_fewer_answers(self.comparison.rows if self.comparison else []):
            yield f"{counted(fewer, 'record')} had fewer answers than the rest."
        whole_prompts = (prompt for prompt in prompts if prompt.outcome is Outcome.WHOLE)
        if failed := sum(prompt.times_sent - prompt.times_whole for prompt in whole_prompts):
            yield (
                f"{counted(failed, 'attempt')} failed on prompts that were answered another time; "
                "a lost epoch cannot be told from a retry."
            )

    def _remarks_on_the_run(self) -> Iterator[str]:
        if self.comparison and self.comparison.left_out_records:
            run = self.comparison.records
            yield f"lm-eval's --limit chose {run:,} of {run + self.comparison.left_out_records:,}."
        if self.unread:
            yield f"The model never saw some of: {', '.join(self.unread)}."
        for command in self.evidence.commands:
            if command["status"] != 0:
                yield f"Apart from the proof, {command['program']} exited {command['status']}."

    @property
    def tally(self) -> dict[Outcome, int]:
        """How many distinct prompts had each outcome."""
        return {outcome: self.evidence.tally[outcome] for outcome in OUTCOMES_IN_WORDS}

    @property
    def confirmed(self) -> int:
        """How many of the whole prompts had a usage that agreed with their count."""
        whole = [prompt for prompt in self.evidence.prompts if prompt.outcome is Outcome.WHOLE]
        return len([prompt for prompt in whole if prompt.is_confirmed])

    @property
    def stopped_by_proxy(self) -> int:
        return sum(prompt.stopped_by_proxy for prompt in self.evidence.prompts)

    @property
    def unread(self) -> dict[str, int]:
        return {place: len(prompts) for place, prompts in sorted(self.ledger.unread.items())}

    @cached_property
    def sizes(self) -> Counter[int]:
        """How many prompts there are of each size. One that was never counted has none."""
        return Counter(prompt.tokens for prompt in self.evidence.prompts if prompt.tokens)

    @cached_property
    def refusals(self) -> list[RefusedRequest]:
        """Those that no retry made up for, the furthest over first."""
        standing = [
            refused
            for (model, fingerprint), refused in self.ledger.refusals.items()
            if model in (*self.evidence.models, UNNAMED)
            and self.ledger.models[model][fingerprint].outcome is Outcome.REFUSED
        ]
        return sorted(standing, key=lambda refused: refused.over or 0, reverse=True)

    @property
    def each_run(self) -> list[str]:
        """Figures for each process of the proxy, if several had requests."""
        runs = self.evidence.busy_runs
        if len(runs) < 2:
            return []
        return [
            f"{run.name}, {run.started[:19]}: {run.whole:,} of {run.prompts:,} prompts read whole"
            for run in runs
        ]

    @property
    def histograms(self) -> list[tuple[str, list[Bin]]]:
        """One of all the prompts, and one for each client that has a cap of its own."""
        histograms = []
        if self.sizes:
            histograms.append(self._histogram("Prompt sizes", self.sizes, self._limit("cap")))
        for client, its_sizes in self.ledger.client_sizes.items():
            if cap := self.ledger.client_caps.get(client):
                histograms.append(self._histogram(f"Prompt sizes of {client}", its_sizes, cap))
        return histograms

    def _histogram(self, title: str, counts: Counter[int], cap: object) -> tuple[str, list[Bin]]:
        named = {"the cap": cap, "the model's length": self._limit("max_model_len")}
        limits = {name: size for name, size in named.items() if isinstance(size, int) and size > 0}
        if not limits:
            return title, sizes.on_their_own_scale(counts, None)
        name = min(limits, key=limits.__getitem__)
        title += f", against {name} of {limits[name]:,} tokens"
        return title, sizes.on_their_own_scale(counts, limits[name])

    def _limit(self, name: str) -> object:
        """Give a limit as it was last in force."""
        return self.ledger.settings[-1]["limits"].get(name) if self.ledger.settings else None

    @cached_property
    def warnings(self) -> list[str]:
        """What may explain a failure, or call for a closer look."""
        warnings = [*self.warnings_on_data, *self._warnings_on_records()]
        others = [model for model in self.ledger.models if model not in self.evidence.models]
        if lacking := [name for name in others if name and is_lacking(self.evidence, name)]:
            warnings.append(lacks_a_model(lacking))
        if requests := self.ledger.inexact_requests:
            warnings.append(f"Requests that were forwarded on an inexact count: {requests:,}.")
        if self.ledger.torn_lines:
            warnings.append(f"Lines of the ledger that were cut short: {self.ledger.torn_lines}.")
        return warnings

    def _warnings_on_records(self) -> Iterator[str]:
        comparison = self.comparison
        knows_whole_prompts = comparison is not None and not comparison.is_by_search
        if not knows_whole_prompts and (pile := sizes.pile(self.sizes)):
            yield (
                f"{self.sizes[pile]:,} prompts pile up at exactly {pile} tokens. The client may "
                "have cut them to that length before it sent them; check with --against."
            )
        if comparison is None or not comparison.unmatched_prompts:
            return
        warning = f"Prompts that match no record: {comparison.unmatched_prompts:,}."
        if any(row.outcome is Fate.ABSENT for row in comparison.rows):
            warning += " They may be the missing records, cut to a limit of the client's own."
        if knows_whole_prompts and not any(comparison.matched.values()):
            warning += (
                " If the client adds examples, choices or a system message, use `run` with "
                "--field, or give --against lm-eval's --log_samples output."
            )
        yield warning

    def as_json(self, ledger_digests: dict[str, str]) -> JsonObject:
        """Give all that the page shows."""
        prompts = self.evidence.prompts
        return {
            "ok": self.is_whole,
            "verdict": self.verdict,
            "checks": [check._asdict() for check in self.checks],
            "warnings": self.warnings,
            "models": [model for model in self.evidence.models if model != UNNAMED],
            "requests": self.ledger.requests,
            "prompts": len(prompts),
            **{outcome.name.lower(): count for outcome, count in self.tally.items()},
            "confirmed": self.confirmed,
            "answers": sum(prompt.answers for prompt in prompts),
            "hit_output_limit": sum(
                prompt.stopped_by_client + prompt.stopped_unasked for prompt in prompts
            ),
            "hit_written_limit": self.stopped_by_proxy,
            "unread": self.unread,
            "refusals": [asdict(refused) for refused in self.refusals],
            "sizes": sizes.percentiles(self.sizes),
            "cap": self._limit("cap"),
            "open": any(run.end is None for run in self.ledger.runs.values()),
            "gaps": self.evidence.gaps,
            "runs": self.each_run,
            "settings": self.ledger.settings,
            "commands": [
                {"program": line["program"], "flags": line.get("flags"), "status": line["status"]}
                for line in self.evidence.commands
            ],
            "first_time": self.ledger.first_time or None,
            "last_time": self.ledger.last_time or None,
            "versions": {"report": __version__, "proxy": sorted(self.ledger.proxy_versions)},
            "ledgers": ledger_digests,
            **_comparison_as_json(self.comparison),
        }


def _comparison_as_json(comparison: Comparison | None) -> JsonObject:
    keys = ("records", "missing", "failures", "unmatched", "proves", "fields", "data", "rows")
    if comparison is None:
        return dict.fromkeys(keys)
    failures = comparison.failures
    # A record that several models lack is named once. An id may be any JSON value.
    missing = {repr(row.id): row.id for row in failures}
    return {
        "records": comparison.records,
        "missing": list(missing.values()),
        "failures": [asdict(row) for row in failures],
        "unmatched": comparison.unmatched_prompts,
        "proves": "records" if comparison.is_by_search else "prompts",
        "fields": sorted(comparison.fields),
        "data": comparison.digests,
        "rows": [asdict(row) for row in comparison.rows],
    }


def _with_fewer_answers(rows: Sequence[Row]) -> int:
    """Count the whole records that have fewer answers than most of their model's do."""
    by_model = defaultdict[str | None, Counter[int]](Counter)
    for row in rows:
        if row.outcome is Fate.WHOLE:
            by_model[row.model][row.answers] += 1
    fewer = 0
    for records_with in by_model.values():
        usual = max(records_with, key=lambda answers: (records_with[answers], answers))
        fewer += sum(records for answers, records in records_with.items() if answers < usual)
    return fewer


def describe_refusal(refused: RefusedRequest) -> str:
    text = f"request {refused.id}: {refused.code}"
    if refused.tokens:
        text += f", {refused.tokens} tokens"
    if refused.over:
        text += f", {refused.over} over the limit of {refused.limit}"
    return text


def describe_fate(row: Row) -> str:
    text = FATES_IN_WORDS[row.outcome]
    if row.share:
        text += f" ({row.share:.0%})"
    return text


def describe_settings(settings: JsonObject) -> str:
    models = []
    for name, length in settings["models"].items():
        models.append(f"{name} ({length} tokens)" if length else name)
    text = f"The server was {settings['server']}, with {listed(models) or 'no model listed'}."
    cap = settings["limits"].get("cap")
    if isinstance(cap, int):
        text += f" The cap was {cap}."
    return text
