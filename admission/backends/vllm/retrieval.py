"""What vLLM does not report of a pooling model, learnt from the bills of a few tiny calls.

Each thing is asked when a request first needs it, so a model that generates is never asked.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from admission.apis.common import EMBEDDINGS
from admission.apis.replies import usage_in
from admission.backends.vllm.formulas import Formula, Method, score_tally
from admission.core.count import Slack
from admission.core.errors import Refusal, Unguardable, invalid
from admission.core.facts import Facts
from admission.core.job import Caller, Job, Read
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import UNLIMITED
from admission.core.server import Api, Measurement, PendingCount
from admission.counting.calls import CountingCalls
from admission.counting.prompts import Prompt, Text
from admission.counting.readers import cohere, scoring
from admission.counting.readers.scoring import Scoring
from admission.counting.tokenizing import Tokenizing
from admission.runtime.client import Answer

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


@dataclass(frozen=True)
class _Missing:
    """Why a route cannot be counted."""

    why: str


@dataclass(frozen=True)
class Prefixed:
    prefix: _Prefix
    prompts: Sequence[Prompt]


class Retrieval:
    def __init__(self, calls: CountingCalls, engine: Tokenizing, facts: Facts) -> None:
        self._calls = calls
        self._engine = engine
        self._counter = engine.counter
        self._facts = facts

    def generates(self) -> bool:
        return self._facts.know("generates", self._ask_generates)

    def read_scoring(self, read: Read[Scoring], body: JsonObject) -> Job[Scoring]:
        self._formula()  # a route that is closed is so for any body, however wrong
        return read(body)

    def count_scoring(self, job: Job[Scoring], caller: Caller) -> PendingCount:
        return score_tally(self._engine, self._formula(), job.prompts[0], caller)

    async def show_scoring(self, job: Job[Scoring], caller: Caller) -> str:
        """Most ways of scoring leave an instruction out."""
        return await self._engine.show(job.of(self._formula().prompts(job.prompts[0])), caller)

    def read_cohere(self, body: JsonObject) -> Job[Prefixed]:
        job, prefix = cohere.read(body), _Prefix()
        if (input_type := body.get("input_type")) is not None:
            if not isinstance(input_type, str):
                raise invalid("`input_type` must be a string.", "input_type")
            prefix = self._facts.know(("prefix", input_type), partial(self._ask_prefix, input_type))
        # Beside a conversation the prefix is a system turn, whose size was not measured.
        exact = prefix.exact and (not prefix.tokens or isinstance(job.prompts[0], Text))
        slack = None if exact else Slack(prefix.tokens * len(job.prompts), UNLIMITED)
        return replace(job.of([Prefixed(prefix, job.prompts)]), slack=slack)

    def count_cohere(self, job: Job[Prefixed], caller: Caller) -> PendingCount:
        (one,) = job.prompts
        return self.count_pooling(EMBEDDINGS.name, job.of(one.prompts), caller, one.prefix.tokens)

    def count_pooling(
        self, path: str, job: Job[Prompt], caller: Caller, prefix: int = 0
    ) -> PendingCount:
        # With no switch to cut, the server rejects what does not fit, so nothing need be learnt.
        ask = partial(self._ask_embedding, path, self._engine.window(caller.model).model_len)
        how = (
            self._facts.know(path, ask) if job.truncation else self._facts.get(path)
        ) or _Embedding()
        prompts = [_lowered(prompt) for prompt in job.prompts] if how.lower_cases else job.prompts
        plain = self._engine.tally(prompts, caller)

        async def finish() -> Measurement:
            measure = await plain.finish()
            count, window = measure.count, measure.window
            if prefix and not count.at_least:
                count = count.resized([length + prefix for length in count.prompts])
            if how.limit:
                window = window._replace(input_len=(how.limit, "the server's max_embed_len"))
            return replace(measure, count=count, window=window)

        return PendingCount(plain.weight, finish)

    def _formula(self) -> Formula:
        found = self._facts.know("formula", self._ask_formula)
        if isinstance(found, _Missing):
            raise Unguardable(found.why)
        return found

    async def _ask_generates(self, caller: Caller) -> bool:
        """An empty body runs nothing, and is a 400 only on a route that the model serves."""
        return (await self._calls.send("/v1/completions", b"{}", caller)).status != 404

    async def _ask_formula(self, caller: Caller) -> Formula | _Missing:
        """The formula that gives every bill, or why there is none."""
        bills = []
        for request in _SCORED:
            answer = await self._calls.send("/rerank", encode(request), caller)
            if answer.status in (400, 404, 405, 501):
                return _Missing(f"The server answered {answer.status} to a tiny test of /rerank. ")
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
        why = f"No known way of joining a query and a document gives the usage reported, {bills}. "
        return _Missing(why)

    async def _total(self, formula: Formula, asked: Scoring, caller: Caller) -> int | None:
        try:
            counted = (await self._counter.count(formula.prompts(asked), caller)).prompts
        except Refusal as refusal:
            if refusal.blames_client:
                return None  # there is no template
            raise
        return sum(formula.lengths(counted, [not text for text in asked.documents.texts]))

    async def _ask_embedding(self, path: str, model_len: int, caller: Caller) -> _Embedding | None:
        request = {"input": _CAPITALS, "truncate_prompt_tokens": model_len}
        answer = await self._calls.send(path, encode(request), caller)
        found = _EMBED_LIMIT.search(answer.complaint) if answer.status == 400 else None
        if found:
            answer = await self._calls.send(path, encode({"input": _CAPITALS}), caller)
        if answer.status == 404:
            return None
        billed = self._bill(path, answer, caller)
        texts = [Text(_CAPITALS, True), Text(_CAPITALS.lower(), True)]
        cased, lowered = (await self._counter.count(texts, caller)).prompts
        return _Embedding(int(found[1]) if found else None, billed == lowered != cased)

    async def _ask_prefix(self, input_type: str, caller: Caller) -> _Prefix:
        """A type that the model lacks is the client's mistake, so only a few are ever kept."""

        async def bill(request: JsonObject) -> int:
            answer = await self._calls.send(cohere.API.name, encode(request), caller)
            return self._bill(cohere.API.name, answer, caller, cohere.API) or 0

        sizes = {
            await bill({"texts": [text], "input_type": input_type}) - await bill({"texts": [text]})
            for text in _PREFIXED
        }
        return _Prefix(max(sizes), exact=len(sizes) == 1)

    def _bill(self, path: str, answer: Answer, caller: Caller, api: Api = EMBEDDINGS) -> int | None:
        if answer.status != 200:
            raise self._calls.blame(path, answer, caller)
        return usage_in(answer.body, api)


def _lowered(prompt: Prompt) -> Prompt:
    return replace(prompt, text=prompt.text.lower()) if isinstance(prompt, Text) else prompt
