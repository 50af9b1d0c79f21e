"""Count a job's prompts with a Counter, against the length of its model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from admission.apis.reading import in_the_form_of
from admission.apis.skeleton import with_media_as_text
from admission.core.count import Count
from admission.core.errors import uncountable
from admission.core.inputs import ceiling
from admission.core.job import Caller, Job
from admission.core.limits import Limits, Window
from admission.core.server import Measurement, PendingCount
from admission.counting.counter import Counter
from admission.counting.messages import as_chat
from admission.counting.prompts import TOKENIZE, Chat, Prompt, Text


@dataclass(frozen=True)
class Tokenizing:
    counter: Counter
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
        renderings = []
        for prompt in job.prompts:
            if isinstance(prompt, Text):
                renderings.append(prompt.text)
            elif isinstance(prompt, Chat):
                renderings.append(await self.counter.show(_as_plain_chat(prompt), caller))
        return " ".join(renderings)

    def tally(self, prompts: Sequence[Prompt], caller: Caller) -> PendingCount:
        if caller.model in self.untested:
            caller = replace(caller, may_count_locally=False)
        drafts = self.counter.draft(prompts, caller)

        async def finish() -> Measurement:
            count = await self.counter.finish(drafts, caller)
            check = partial(_check_bound, count) if count.at_least else None
            return Measurement(count, self.window(caller.model), check)

        return PendingCount(sum(draft.weight for draft in drafts), finish)


def _as_plain_chat(chat: Chat) -> Chat:
    """Restate a skeleton for /tokenize. No route that is on by default renders the Messages API."""
    request = chat.request
    if chat.route != TOKENIZE:
        with in_the_form_of("Messages", "messages"):
            request = as_chat(request)
    return Chat(request | {"messages": with_media_as_text(request["messages"])})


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
