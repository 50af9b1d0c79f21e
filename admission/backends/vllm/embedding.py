"""vLLM's routes that embed or classify.

No page says whether such a model lower-cases its input, has a `max_embed_len`, or puts a prefix
before a text. Each is learnt from the usage of a few tiny calls, when a request first needs it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from admission.apis.common import EMBEDDINGS
from admission.apis.replies import usage_in
from admission.backends.vllmstyle import Shared, TokenizedEndpoint, VllmStyleEndpoint
from admission.core.api import Api
from admission.core.count import Slack
from admission.core.endpoint import Measurement, PendingCount
from admission.core.errors import invalid
from admission.core.job import Caller, Job, Reader
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import UNLIMITED, InputLimit
from admission.counting.batches import count_batch
from admission.counting.calls import CountingCalls
from admission.counting.prompts import Prompt, Text
from admission.counting.readers import cohere, pooling

# Any tokenizer that keeps capitals needs more tokens for this than for its lower case.
_CAPITALS = "tHe wOrLd iS hErE"
# The key of what was last found of casing. It lasts, since each reply's usage tests it again.
_CASING = "casing"
_EMBED_LIMIT = re.compile(r"max_model_len ?= ?(\d+)")
# Each begins in another way, to show whether a prefix merges with the text after it.
_PREFIXED = ("a", " Sunday", "7", "understanding")


@dataclass(frozen=True)
class _Habits:
    """How a route treats one text."""

    # It is set where it is below the context length.
    max_embed_len: int | None = None
    lower_cases: bool = False


class PoolingEndpoint(TokenizedEndpoint):
    """/v1/embeddings, /pooling or /classify."""

    def __init__(
        self, api: Api, reader: Reader[Prompt], shared: Shared, calls: CountingCalls
    ) -> None:
        super().__init__(api, reader, shared)
        self._calls = calls

    def count(self, job: Job[Prompt], caller: Caller) -> PendingCount:
        habits: _Habits | None = self.identity.facts.get(self.api.name)
        if habits is None and not self._must_learn(job):
            habits = _Habits(lower_cases=self.identity.kept.get(_CASING) == "lowered")
        if habits:
            pending = self._count_prompts(job.prompts, caller, lowered=habits.lower_cases)
            return PendingCount(pending.weight, partial(_finish_by, habits, pending))

        # The body is gone by the time the server has said which of these two is right.
        as_sent = self._count_prompts(job.prompts, caller, lowered=False)
        lowered = self._count_prompts(job.prompts, caller, lowered=True)
        finish = partial(self._learn_and_finish, as_sent, lowered, caller)
        return PendingCount(as_sent.weight + lowered.weight, finish)

    def _must_learn(self, job: Job[Prompt]) -> bool:
        """Given no leave to cut, the server rejects what does not fit, so only casing matters."""
        if job.truncation:
            return True
        if self.identity.kept.get(_CASING):
            return False
        return any(prompt != _in_lower_case(prompt) for prompt in job.prompts)

    def _count_prompts(
        self, prompts: Sequence[Prompt], caller: Caller, *, lowered: bool
    ) -> PendingCount:
        if lowered:
            prompts = [_in_lower_case(prompt) for prompt in prompts]
        return count_batch(self.tokenizing, prompts, caller)

    async def _learn_and_finish(
        self, as_sent: PendingCount, lowered: PendingCount, caller: Caller
    ) -> Measurement:
        model_len = self.tokenizing.window_of(caller.model).model_len
        ask = partial(self._ask_habits, model_len, caller.for_a_test())
        habits = await self.identity.facts.learn(self.api.name, ask) or _Habits()
        return await _finish_by(habits, lowered if habits.lower_cases else as_sent)

    async def _ask_habits(self, model_len: int, caller: Caller) -> _Habits | None:
        """Embed a few capitals. It gives None if this route takes no such request."""
        path = self.api.name
        # Asked to keep more than `max_embed_len`, the server names that limit in its error.
        request = {"input": _CAPITALS, "truncate_prompt_tokens": model_len}
        answer = await self._calls.send(path, encode(request), caller)
        max_embed_len = None
        if answer.status == 400 and (named := _EMBED_LIMIT.search(answer.complaint)):
            max_embed_len = int(named[1])
            answer = await self._calls.send(path, encode({"input": _CAPITALS}), caller)
        if answer.status in (400, 404, 501):
            return None
        if answer.status != 200:
            raise self._calls.blame(path, answer, caller)

        texts = [Text(text, add_special_tokens=True) for text in (_CAPITALS, _CAPITALS.lower())]
        cased, lowered = (await self.tokenizing.counter.count(texts, caller)).prompts
        lower_cases = cased != lowered and usage_in(answer.body, EMBEDDINGS) == lowered
        self.identity.kept.put(_CASING, "lowered" if lower_cases else "kept")
        return _Habits(max_embed_len, lower_cases)


async def _finish_by(habits: _Habits, pending: PendingCount) -> Measurement:
    measurement = await pending.finish()
    if not habits.max_embed_len:
        return measurement
    limit = InputLimit(habits.max_embed_len, "the server's max_embed_len")
    return replace(measurement, window=measurement.window._replace(input_limit=limit))


def _in_lower_case(prompt: Prompt) -> Prompt:
    if isinstance(prompt, Text):
        return replace(prompt, text=prompt.text.lower())
    return prompt


@dataclass(frozen=True)
class CohereInputs:
    """The prompts of a request to /v2/embed, and the field that picks their prefix."""

    prompts: Sequence[Prompt]
    input_type: str | None


@dataclass(frozen=True)
class _Prefix:
    tokens: int
    # It is false if the prefix merges with the start of some texts.
    is_exact: bool


class CohereEndpoint(VllmStyleEndpoint[CohereInputs]):
    """/v2/embed, which is /v1/embeddings with a prefix before each text."""

    needs_skeletons = False

    def __init__(self, shared: Shared, calls: CountingCalls) -> None:
        super().__init__(cohere.API, _read_cohere, shared)
        self._calls = calls
        self._embeddings = PoolingEndpoint(EMBEDDINGS, pooling.read, shared, calls)

    def count(self, job: Job[CohereInputs], caller: Caller) -> PendingCount:
        (inputs,) = job.prompts
        pending = self._embeddings.count(job.with_prompts(inputs.prompts), caller)
        if inputs.input_type is None:
            return pending
        are_texts = isinstance(inputs.prompts[0], Text)
        finish = partial(self._finish_with_prefix, pending, inputs.input_type, are_texts, caller)
        return PendingCount(pending.weight, finish)

    async def _finish_with_prefix(
        self, pending: PendingCount, input_type: str, are_texts: bool, caller: Caller
    ) -> Measurement:
        ask = partial(self._ask_prefix, input_type, caller.for_a_test())
        prefix = await self.identity.facts.learn(("prefix", input_type), ask)
        measurement = await pending.finish()
        count = measurement.count
        if count.is_lower_bound:
            return measurement
        count = count.resized([length + prefix.tokens for length in count.prompts])
        # Beside a conversation the prefix is a system turn, whose size was not measured.
        is_a_system_turn = prefix.tokens != 0 and not are_texts
        if is_a_system_turn or not prefix.is_exact:
            count = count.within(Slack(below=prefix.tokens * len(count.prompts), above=UNLIMITED))
        return replace(measurement, count=count)

    async def _ask_prefix(self, input_type: str, caller: Caller) -> _Prefix:
        """Embed some texts with the prefix and without. A type that the model lacks raises."""
        sizes = set()
        for text in _PREFIXED:
            with_prefix = await self._usage_of({"texts": [text], "input_type": input_type}, caller)
            without = await self._usage_of({"texts": [text]}, caller)
            sizes.add(with_prefix - without)
        return _Prefix(max(sizes), is_exact=len(sizes) == 1)

    async def _usage_of(self, request: JsonObject, caller: Caller) -> int:
        reply = await self._calls.ask(self.api.name, encode(request), caller)
        return usage_in(reply, self.api) or 0


def _read_cohere(body: JsonObject) -> Job[CohereInputs]:
    job = cohere.read(body)
    input_type = body.get("input_type")
    if not isinstance(input_type, str | None):
        raise invalid("`input_type` must be a string.", "input_type")
    return job.with_prompts([CohereInputs(job.prompts, input_type)])
