"""vLLM's own routes for decisions. stubs.py explains how they are counted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from admission.apis.common import CHAT
from admission.apis.decisionbody import parse_decision
from admission.apis.decisiontexts import UNREAD_FIELD_ADVICE, lost_text
from admission.apis.replies import usage_in
from admission.backends.vllm.deciding import Habits, learn_habits, tokens_beyond_the_stub
from admission.backends.vllm.decisionreader import Decision
from admission.backends.vllm.stubs import Stub, stub_of
from admission.backends.vllmstyle import Shared
from admission.core.api import Api
from admission.core.count import LOOSE, Count
from admission.core.endpoint import Cuts, Endpoint, Measurement, PendingCount
from admission.core.errors import Excess, overflow
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, encode, footprint, object_or_empty
from admission.core.limits import InputLimit
from admission.core.unread import Unread
from admission.counting.bound import lower_bound
from admission.counting.calls import CountingCalls, TooLongToCount, map_bounded
from admission.counting.prompts import TOKENIZE
from admission.runtime import workers

# While it is counted, a state is held as written, and as sent to be tokenized.
_COPIES = 2


class DecisionEndpoint(Endpoint[Decision]):
    """A route on which some models drop a part of a long state, and say nothing of it."""

    needs_skeletons = False

    def __init__(
        self,
        api: Api,
        reader: Callable[[JsonObject], Decision],
        shared: Shared,
        calls: CountingCalls,
    ) -> None:
        super().__init__(api, shared.identity, Cuts.UNASKED)
        self._reader = reader
        self._tokenizing = shared.tokenizing
        self._calls = calls

    def parse(self, body: bytes, content_type: str) -> JsonObject:
        return parse_decision(body)

    def read(self, body: JsonObject) -> Job[Decision]:
        decision = self._reader(body)
        return Job([decision], decision.state_field, model=body.get("model"))

    def count(self, job: Job[Decision], caller: Caller) -> PendingCount:
        (decision,) = job.prompts
        parts = [decision.state, decision.questions, decision.media, decision.other_fields]
        return PendingCount(_COPIES * footprint(parts), partial(self._finish, decision, caller))

    async def show(self, job: Job[Decision], caller: Caller) -> str:
        return repr(job.prompts)  # /invocations asks, though the count finds what is unread

    def check_reply(self, count: Count, payload: bytes) -> None:
        """Some models have a limit of their own, which no route reports."""
        usage = usage_in(object_or_empty(payload), self.api)
        if usage is None or usage >= count.usage_range.start:
            return
        dropped = (count.total - usage) // len(count.prompts)
        detail = f"the server read only {usage} of its {count.total} tokens; its answer is withheld"
        raise overflow(count.longest - dropped, Excess(dropped, detail), "state")

    async def _finish(self, decision: Decision, caller: Caller) -> Measurement:
        habits = await self._habits(caller)
        state = await workers.run(caller.size, partial(habits.json_style.write, decision.state))
        counter = self._tokenizing.counter
        tokenize = counter.encoder(caller)
        window = self._tokenizing.window_of(caller.model)
        if habits.generates:
            room = InputLimit(window.model_len - 1, "the model length less one token of output")
            window = window._replace(input_limit=room)

        stub = stub_of(state)
        try:
            if bound := await lower_bound(state, caller.count_limit, tokenize):
                return Measurement(Count.lower_bound(bound), window)
            growth = await tokens_beyond_the_stub(state, stub.text, tokenize)
        except TooLongToCount as stopped:
            return Measurement(Count.lower_bound(stopped.at_least), window)

        asking = _Asking(self.api.name, decision, stub, habits, caller)
        lengths = {name: length + growth for name, length in (await asking.lengths()).items()}
        count = counter.count_of_encoded(list(lengths.values()), sum(lengths.values()), caller)
        is_written_as_known = isinstance(decision.state, str) or habits.knows_json_style
        if not (stub.is_exact and is_written_as_known) or asking.is_joint:
            count = count.within(LOOSE)
        return Measurement(
            count,
            window,
            name_of_longest=max(lengths, key=lengths.__getitem__) if len(lengths) > 1 else None,
            unread=decision.unread + await asking.unread_fields(),
        )

    async def _habits(self, caller: Caller) -> Habits:
        """Give the model's habits. They take forward passes, so they last as its prompts do."""
        tester = caller.for_a_test()
        prompts = await self.identity.facts.learn("prompts", partial(self._sample_prompts, tester))
        tokenize = self._tokenizing.counter.encoder(tester)
        learn = partial(learn_habits, self._calls, tokenize, tester)
        return await self.identity.kept.learn(("decisions", prompts), learn)

    async def _sample_prompts(self, caller: Caller) -> bytes:
        """Give a value that changes with vLLM's release or its chat template. It runs no model."""
        version = await self._calls.send("/version", None, caller)
        chat = await self._calls.send(TOKENIZE, encode(CHAT.sample), caller)
        return encode([version.body.get("version"), chat.body.get("tokens")])


@dataclass(frozen=True)
class _Asking:
    """The calls that measure one request's questions, with a stub for its state."""

    path: str
    decision: Decision
    stub: Stub
    habits: Habits
    caller: Caller

    @property
    def is_joint(self) -> bool:
        """The server then groups the questions as it sees fit, with the state in each group."""
        return self.decision.other_fields.get("joint") is True and len(self.decision.questions) > 1

    async def lengths(self) -> dict[str, int]:
        """Give the length of each prompt, under the client's name for its question."""
        groups = self._groups()
        lengths = await map_bounded(self._usage, list(groups.values()))
        media_tokens = 0
        if self.decision.media:
            # Every prompt has the same media, so they are sent with only one.
            first = next(iter(groups.values()))
            media_tokens = await self._usage(first, self.decision.media) - lengths[0]
        return {name: length + media_tokens for name, length in zip(groups, lengths, strict=True)}

    async def unread_fields(self) -> list[Unread]:
        """Find the fields whose text, short or long, makes no difference to the usage."""
        first = next(iter(self._groups().values()))
        unread = []
        for name in self.decision.fields_with_text:
            longer = {name: _lengthened(self.decision.other_fields[name])}
            if await self._usage(first, longer) == await self._usage(first):
                path = (name,)
                unread.append(lost_text(path, UNREAD_FIELD_ADVICE))
        return unread

    def _groups(self) -> dict[str, Any]:
        """Give the value of `questions` for each prompt."""
        if self.habits.has_prompt_for_each_question and not self.is_joint:
            return self.decision.each_question()
        return {"questions": self.decision.questions}

    async def _usage(self, questions: Any, changes: JsonObject | None = None) -> int:
        decision = self.decision
        # Some models write a null state in a way of their own.
        state = None if decision.state is None else self.stub.text
        request = decision.other_fields | {decision.state_field: state, "questions": questions}
        usage = await self.habits.runner.usage(self.path, request | (changes or {}), self.caller)
        return usage.input_tokens


def _lengthened(value: Any) -> Any:
    """Copy a value with two more words in each of its texts."""
    if isinstance(value, dict):
        return {key: _lengthened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_lengthened(item) for item in value]
    return f"{value} and more" if isinstance(value, str) else value
