"""Count a job's prompts with a PromptCounter, against the length of its model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from admission.core.count import Count
from admission.core.errors import uncountable
from admission.core.inputs import ceiling
from admission.core.job import Caller, Job
from admission.core.limits import Limits, Window
from admission.core.server import Measurement, PendingCount
from admission.counting.counter import PromptCounter
from admission.counting.prompts import Prompt


@dataclass(frozen=True)
class Tokenizing:
    counter: PromptCounter
    # Gives the window of a model, by its name.
    window: Callable[[str | None], Window]
    # The models whose weights are not those that the local tokenizer was tested against.
    untested: frozenset[str] = frozenset()

    def count(self, job: Job[Prompt], caller: Caller) -> PendingCount:
        return self.tally(job.prompts, caller)

    async def show(self, job: Job[Prompt], caller: Caller) -> str:
        caller = (
            replace(caller, may_count_locally=False) if caller.model in self.untested else caller
        )
        return " ".join([await self.counter.show(prompt, caller) for prompt in job.prompts])

    def tally(self, prompts: Sequence[Prompt], caller: Caller) -> PendingCount:
        if caller.model in self.untested:
            caller = replace(caller, may_count_locally=False)
        draft = self.counter.draft(prompts, caller)

        async def finish() -> Measurement:
            count = await self.counter.finish(draft, caller)
            check = partial(_check_bound, count) if count.at_least else None
            return Measurement(count, self.window(caller.model), check)

        return PendingCount(draft.weight, finish)


def windows(
    models: Mapping[str, int | None], unlisted: int, **rest: Any
) -> Callable[[str | None], Window]:
    """For a server whose windows differ only in the model's length."""
    return lambda model: Window(models.get(model or "") or unlisted, **rest)


async def _check_bound(count: Count, limits: Limits) -> None:
    if count.longest <= ceiling(limits, generates=False).longest_prompt:
        raise uncountable(
            "prompt",
            f"/tokenize stops at {count.longest - 1} tokens; raise the server's "
            "--max-tokenize-tokens, or start the proxy with --tokenizer",
        )


async def as_counted(job: Job[object], caller: Caller) -> str:
    """For a server that shows no prompt. It finds only the texts that the count leaves out."""
    return repr(job.prompts)
