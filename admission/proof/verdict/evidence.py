"""All that a verdict rests on: a ledger, the models to judge, and the comparison with the data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from admission.proof.ledger.format import CommandLine
from admission.proof.ledger.ledger import UNNAMED, Ledger
from admission.proof.ledger.prompts import Outcome, Prompt
from admission.proof.ledger.runs import Run
from admission.proof.verdict.expected import DataSet, union_of
from admission.proof.verdict.rows import Comparison, compare
from admission.proof.verdict.version2 import comparison_stored_in


@dataclass(frozen=True)
class Evidence:
    ledger: Ledger
    # The models that are judged, and whether --model chose them.
    models: list[str]
    models_were_named: bool
    # None if the run was compared with no data.
    comparison: Comparison | None

    @classmethod
    def of(
        cls, ledger: Ledger, data_sets: list[DataSet] | None = None, named: Sequence[str] = ()
    ) -> Self:
        """Gather the evidence. For data or models that are not given, `run`'s own stand."""
        commands = _commands_in(ledger)
        stored_data = [data for line in commands if (data := line.get("data")) is not None]
        if data_sets is None and stored_data:
            data_sets = union_of(stored_data)
        named = named or [model for line in commands for model in line.get("under_test", ())]

        expected = [model for line in commands for model in line.get("expected", ())]
        expected += [data_set.model for data_set in data_sets or () if data_set.model]
        models = _models_to_judge(ledger, named, expected)
        if data_sets is None:
            comparison = comparison_stored_in(ledger)
        else:
            comparison = compare(ledger, data_sets, models)
        return cls(ledger, models, bool(named) and models != [UNNAMED], comparison)

    @property
    def commands(self) -> list[CommandLine]:
        return _commands_in(self.ledger)

    @property
    def busy_runs(self) -> list[Run]:
        """The runs that had requests, in order."""
        runs = [run for run in self.ledger.runs.values() if run.prompts]
        return sorted(runs, key=lambda run: run.started)

    @property
    def is_a_union(self) -> bool:
        """Whether several runs, such as shards or a stop and its resumption, share some data."""
        return self.comparison is not None and len(self.ledger.runs) > 1

    @cached_property
    def gaps(self) -> list[str]:
        return [gap for run in self.ledger.runs.values() for gap in run.gaps()]

    @cached_property
    def prompts(self) -> list[Prompt]:
        """The distinct prompts of the models that are judged, and any that name no model."""
        prompts: list[Prompt] = []
        for model in dict.fromkeys([*self.models, UNNAMED]):
            prompts += self.ledger.models.get(model, {}).values()
        return prompts

    @cached_property
    def tally(self) -> Counter[Outcome]:
        return Counter(prompt.outcome for prompt in self.prompts)

    def prompts_of_no_record(self) -> Iterator[Prompt]:
        """Give the prompts that the data does not explain, such as a warm-up."""
        if self.comparison is None:
            return
        for model in dict.fromkeys([*self.models, UNNAMED]):
            matched = self.comparison.matched.get(model, ())
            for fingerprint, prompt in self.ledger.models.get(model, {}).items():
                if fingerprint not in matched:
                    yield prompt


def _commands_in(ledger: Ledger) -> list[CommandLine]:
    return [run.command for run in ledger.runs.values() if run.command]


def _models_to_judge(ledger: Ledger, named: Sequence[str], expected: Sequence[str]) -> list[str]:
    """`expected` are those that a harness says it has tested, which may have gone around it."""
    seen = [model for model in ledger.models if model != UNNAMED]
    if not seen:
        return [UNNAMED]  # the ledger cannot tell its models apart
    return list(dict.fromkeys(named or [*seen, *expected]))
