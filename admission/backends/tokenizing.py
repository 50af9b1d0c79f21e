"""What the servers that are counted by a PromptCounter have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from admission.backends.base import Backend, Finding, Tally
from admission.counting.conversation import Feature
from admission.counting.counter import PromptCounter
from admission.counting.prompts import Caller, Prompt
from admission.dialects import envelopes
from admission.errors import uncountable
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.inputs import ceiling
from admission.policy.limits import Count, Limits, Window

HELPERS = (
    Api(name="/tokenize", envelope=envelopes.openai, runs_prompts=False),
    Api(name="/detokenize", envelope=envelopes.openai, runs_prompts=False),
    Api(name="/v1/messages/count_tokens", envelope=envelopes.anthropic, runs_prompts=False),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Tokenizing(Backend):
    model_len: int
    counter: PromptCounter

    def tally(self, api: Api, job: Job[Any], caller: Caller, size: int) -> Tally:
        return PromptTally(self, job.prompts, caller, size)

    def window(self, model: Any) -> Window:
        return Window(self.length_of(model), cuts_for_output=True)

    def length_of(self, model: Any) -> int:
        return (self.models.get(model) if isinstance(model, str) else None) or self.model_len

    def succeeding(self, last: Backend) -> Self:
        """A local tokenizer that a request disproved stays so while the same models are served."""
        earlier = last.counter
        if earlier and earlier.disproved and earlier.remote and last.models == self.models:
            self.counter.give_up_local(earlier.disagreement or "")
        return self

    def examine(self) -> Iterator[Finding]:
        yield _examine_counter(self.counter)
        yield from self.findings


class PromptTally(Tally):
    def __init__(
        self, backend: Tokenizing, prompts: Sequence[Prompt], caller: Caller, size: int
    ) -> None:
        self.backend = backend
        self.caller = caller
        self._draft = backend.counter.draft(prompts, caller, size)
        self.weight = self._draft.weight

    async def finish(self) -> tuple[Count, Window]:
        count = await self.backend.counter.finish(self._draft, self.caller)
        return count, self.backend.window(self.caller.model)

    async def check_uncut(self, count: Count, limits: Limits) -> None:
        if count.at_least and count.longest <= ceiling(limits, generates=False).longest_prompt:
            raise uncountable(
                "prompt",
                f"/tokenize stops at {count.longest - 1} tokens; raise the server's "
                "--max-tokenize-tokens, or start the proxy with --tokenizer",
            )


def read_lengths(cards: Sequence[JsonObject]) -> dict[str, int | None]:
    """Each model's length, from /v1/models. A LoRA adapter has its parent's."""
    own = {str(card.get("id")): card.get("max_model_len") for card in cards}
    lengths = {
        str(card.get("id")): own.get(str(card.get("parent"))) or card.get("max_model_len")
        for card in cards
    }
    return {
        name: one if isinstance(one, int) and one > 0 else None for name, one in lengths.items()
    }


def _examine_counter(counter: PromptCounter) -> Finding:
    if not counter.local:
        return Finding("ok", "tokenizer", "counts come from /tokenize")
    if not counter.remote:
        text = "no /tokenize can confirm --tokenizer, so counts are inexact"
        return Finding("note", "tokenizer", text)
    if counter.disagreement:
        mend = "give --tokenizer what the server loads, or leave it out"
        return Finding("FAIL", "tokenizer", f"{counter.local.name}: {counter.disagreement}; {mend}")
    if left := sorted(set(Feature) - counter.trusted - {Feature.OTHER}):
        text = f"--tokenizer agrees on text; /tokenize will count requests with {', '.join(left)}"
        return Finding("note", "tokenizer", text)
    return Finding("ok", "tokenizer", f"{counter.local.name} agrees with /tokenize")
