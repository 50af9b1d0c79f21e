"""What vLLM does not report of a pooling model, learnt from the bills of a few tiny calls.

Each thing is asked when a request first needs it, so a model that generates is never asked.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from admission.backends.base import Closed, Lesson, Tally
from admission.backends.tokenizing import PromptTally, Tokenizing
from admission.backends.vllm import invocations
from admission.backends.vllm.formulas import Formula, Method, ScoreTally
from admission.client import Answer
from admission.counting.calls import CountingCalls
from admission.counting.counter import PromptCounter
from admission.counting.prompts import Caller, Prompt, Text
from admission.dialects import cohere, scoring
from admission.dialects.replies import ReplyScanner
from admission.dialects.scoring import Scoring
from admission.errors import Refusal, invalid
from admission.jsonbody import JsonObject, encode
from admission.model import Api, Job
from admission.policy.limits import Count, Window

Fact = TypeVar("Fact")

_CAPITALS = "London Paris NAIROBI"
_EMBED_LIMIT = re.compile(r"max_model_len ?= ?(\d+)")
# Between them: one query for several documents, halves that merge when joined, capitals, an
# empty document, and an instruction.
_SCORED: tuple[JsonObject, ...] = (
    {"query": "a", "documents": ["a"]},
    {"query": "Sunday ", "documents": ["Leeds", _CAPITALS, ""]},
    {"query": "Why?", "documents": ["7 of them", "b"], "instruction": "Weigh the answer."},
)
# Each begins in another way, to show whether a prefix merges with the text after it.
_PREFIXED = ("a", " Sunday", "7", "understanding")


@dataclass(frozen=True)
class _Embedding:
    """How a route treats one text."""

    # `max_embed_len`, where it is below the model's length.
    limit: int | None = None
    lower_cases: bool = False


@dataclass(frozen=True)
class _Prefix:
    tokens: int = 0
    exact: bool = True


class Retrieval:
    def __init__(self, calls: CountingCalls, counter: PromptCounter) -> None:
        self._calls = calls
        self._counter = counter
        self._facts: dict[tuple[str, ...], Any] = {}
        self._learning = asyncio.Lock()

    def read(self, api: Api, body: JsonObject) -> Job[Any]:
        assert api.read
        if api in (scoring.RERANK_API, scoring.SCORE_API):
            self._formula()
        job = api.read(body)
        if api is cohere.API and body.get("input_type") is not None:
            job.prompts = [_Prefixed(self._prefix(body["input_type"]), job.prompts)]
        return job

    def read_invocation(self, body: JsonObject) -> Job[Any]:
        generates = "messages" not in body or self._know(("generates",), self._ask_generates)
        read = invocations.api_of(body, generates=generates).read
        assert read
        return read(body)

    def tally(
        self, backend: Tokenizing, api: Api, job: Job[Any], caller: Caller, size: int
    ) -> Tally:
        first = job.prompts[0]
        if isinstance(first, Scoring):
            tally = ScoreTally(backend, self._formula(), first, caller, size)
            job.label = tally.label
            return tally
        prefix, prompts = (
            (first.prefix, first.prompts)
            if isinstance(first, _Prefixed)
            else (_Prefix(), job.prompts)
        )
        # With no switch to cut, the server rejects what does not fit, so nothing need be learnt.
        path = "/v1/embeddings" if api is cohere.API else api.name
        ask = partial(self._ask_embedding, path, backend.length_of(caller.model))
        how = self._know((path,), ask) if job.truncation else self._facts.get((path,), _Embedding())
        if how.lower_cases:
            prompts = [_lowered(prompt) for prompt in prompts]
        # Beside a conversation the prefix is a system turn, whose size was not measured.
        job.exact &= prefix.exact and (not prefix.tokens or isinstance(prompts[0], Text))
        return _EmbedTally(backend, prompts, caller, size, how.limit, prefix.tokens)

    @staticmethod
    def may_cut(job: Job[Any]) -> bool:
        first = job.prompts[0]
        return isinstance(first, Scoring) and bool(first.queries.keep or first.documents.keep)

    def _know(self, key: tuple[str, ...], ask: Callable[[Caller], Awaitable[Fact]]) -> Fact:
        async def learn(caller: Caller) -> None:
            async with self._learning:
                if key not in self._facts:
                    self._facts[key] = await ask(Caller(None, caller.headers, caller.brings_key))

        if key not in self._facts:
            raise Lesson(learn)
        fact: Fact = self._facts[key]
        return fact

    def _formula(self) -> Formula:
        found = self._know(("formula",), self._ask_formula)
        if isinstance(found, str):
            raise Closed(found)
        return found

    def _prefix(self, input_type: Any) -> _Prefix:
        if not isinstance(input_type, str):
            raise invalid("`input_type` must be a string.", "input_type")
        return self._know(("prefix", input_type), partial(self._ask_prefix, input_type))

    async def _ask_generates(self, caller: Caller) -> bool:
        """An empty body runs nothing, and is a 400 only on a route that the model serves."""
        return (await self._calls.send("/v1/completions", b"{}", caller)).status != 404

    async def _ask_formula(self, caller: Caller) -> Formula | str:
        """The formula that gives every bill, or why there is none."""
        bills = []
        for request in _SCORED:
            answer = await self._calls.send("/rerank", encode(request), caller)
            if answer.status in (400, 404, 405, 501):
                return f"The server answered {answer.status} to a tiny test of /rerank. "
            bills.append(self._bill("/rerank", answer, caller))
        scorings = [scoring.read_rerank(request).prompts[0] for request in _SCORED]
        one_pair = await self._total(Formula(Method.PAIRED), scorings[0], caller)
        for formula in (
            Formula(Method.APART),
            Formula(Method.PAIRED, pair_tokens=(bills[0] or 0) - (one_pair or 0)),
            Formula(Method.JOINED),
            Formula(Method.TEMPLATED),
            Formula(Method.APART, lower_cases=True),
            Formula(Method.JOINED, lower_cases=True),
        ):
            totals = [await self._total(formula, one, caller) for one in scorings]
            if all(totals) and totals == bills:
                return formula
        return f"No known way of joining a query and a document gives this model's bills, {bills}. "

    async def _total(self, formula: Formula, asked: Scoring, caller: Caller) -> int | None:
        try:
            counted = await self._counter.lengths(formula.prompts(asked), caller)
        except Refusal as refusal:
            if refusal.blames_client:
                return None  # there is no template
            raise
        return sum(formula.lengths(counted, [not text for text in asked.documents.texts]))

    async def _ask_embedding(self, path: str, model_len: int, caller: Caller) -> _Embedding:
        request = {"input": _CAPITALS, "truncate_prompt_tokens": model_len}
        answer = await self._calls.send(path, encode(request), caller)
        found = _EMBED_LIMIT.search(answer.complaint) if answer.status == 400 else None
        if found:
            answer = await self._calls.send(path, encode({"input": _CAPITALS}), caller)
        billed = None if answer.status == 404 else self._bill(path, answer, caller)
        texts = [Text(_CAPITALS, True), Text(_CAPITALS.lower(), True)]
        cased, lowered = await self._counter.lengths(texts, caller)
        return _Embedding(int(found[1]) if found else None, billed == lowered != cased)

    async def _ask_prefix(self, input_type: str, caller: Caller) -> _Prefix:
        """A type that the model lacks is the client's mistake, so only a few are ever kept."""

        async def bill(request: JsonObject) -> int:
            answer = await self._calls.send(cohere.API.name, encode(request), caller)
            return self._bill(cohere.API.name, answer, caller, cohere.API.bill) or 0

        sizes = {
            await bill({"texts": [text], "input_type": input_type}) - await bill({"texts": [text]})
            for text in _PREFIXED
        }
        return _Prefix(max(sizes), exact=len(sizes) == 1)

    def _bill(self, path: str, answer: Answer, caller: Caller, key: str = "usage") -> int | None:
        if answer.status != 200:
            raise self._calls.blame(path, answer, caller)
        return ReplyScanner.bill_in(encode(answer.body), key)


@dataclass(frozen=True)
class _Prefixed:
    prefix: _Prefix
    prompts: Sequence[Prompt]


class _EmbedTally(PromptTally):
    def __init__(
        self,
        backend: Tokenizing,
        prompts: Sequence[Prompt],
        caller: Caller,
        size: int,
        limit: int | None,
        prefix_tokens: int,
    ) -> None:
        super().__init__(backend, prompts, caller, size)
        self._limit = limit
        self._prefix_tokens = prefix_tokens

    async def finish(self) -> tuple[Count, Window]:
        count, window = await super().finish()
        if self._prefix_tokens and not count.at_least:
            lengths = tuple(length + self._prefix_tokens for length in count.prompts)
            count = replace(count, prompts=lengths, total=sum(lengths))
        if self._limit:
            window = window._replace(input_len=(self._limit, "the server's max_embed_len"))
        return count, window


def _lowered(prompt: Prompt) -> Prompt:
    return replace(prompt, text=prompt.text.lower()) if isinstance(prompt, Text) else prompt
