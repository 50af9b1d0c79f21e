"""vLLM's /rerank and /score.

No page says how a model joins a query to a document. So three tiny requests are scored, and the
formula that gives the usage of all three is the model's.
"""

from functools import partial

from admission.apis.replies import usage_in
from admission.backends.vllm.formulas import Formula, Method, count_scoring
from admission.backends.vllmstyle import Shared, VllmStyleEndpoint
from admission.core.api import Api
from admission.core.endpoint import PendingCount
from admission.core.errors import Refusal, not_guarded
from admission.core.job import Caller, Job, Reader
from admission.core.jsonbody import JsonObject, encode
from admission.counting.calls import CountingCalls
from admission.counting.readers.scoring import RERANK_API, Scoring, read_rerank

# Between them: one query for several documents, halves that merge when joined, capitals, an
# empty document, and an instruction.
_TESTS: tuple[JsonObject, ...] = (
    {"query": "a", "documents": ["a"]},
    {"query": "Sunday ", "documents": ["Leeds", "London Paris NAIROBI", ""]},
    {"query": "Why?", "documents": ["7 of them", "b"], "instruction": "Weigh the answer."},
)
_NO_SUCH_ROUTE = (400, 404, 405, 501)


class ScoringEndpoint(VllmStyleEndpoint[Scoring]):
    """A route that weighs documents against a query."""

    def __init__(
        self, api: Api, reader: Reader[Scoring], shared: Shared, calls: CountingCalls
    ) -> None:
        super().__init__(api, reader, shared)
        self._calls = calls
        # The model's formula, or a sentence on why there is none. It is copied here by `prepare`,
        # since the fact itself may expire before the request is counted.
        self._formula: Formula | str = "The model was not found to score. "

    async def prepare(self, caller: Caller) -> None:
        ask = partial(self._ask_formula, caller)
        self._formula = await self.identity.facts.learn("formula", ask)
        self._formula_or_refuse(caller)

    def count(self, job: Job[Scoring], caller: Caller) -> PendingCount:
        (scoring,) = job.prompts
        return count_scoring(self.tokenizing, self._formula_or_refuse(caller), scoring, caller)

    async def show(self, job: Job[Scoring], caller: Caller) -> str:
        (scoring,) = job.prompts
        prompts = self._formula_or_refuse(caller).prompts(scoring)
        return await self.tokenizing.show(prompts, caller)

    def _formula_or_refuse(self, caller: Caller) -> Formula:
        if isinstance(self._formula, str):
            raise not_guarded(caller.path, self._formula)
        return self._formula

    async def _ask_formula(self, caller: Caller) -> Formula | str:
        usages = []
        for request in _TESTS:
            answer = await self._calls.send("/rerank", encode(request), caller)
            if answer.status in _NO_SUCH_ROUTE:
                return f"To a tiny test of /rerank, the server {answer.summary.rstrip('.')}. "
            if answer.status != 200:
                raise self._calls.blame("/rerank", answer, caller)
            usages.append(usage_in(answer.body, RERANK_API))

        scorings = [read_rerank(request).prompts[0] for request in _TESTS]
        bare_pair = await self._total_by(Formula(Method.PAIRED), scorings[0], caller)
        pair_tokens = (usages[0] or 0) - (bare_pair or 0)
        candidates = (
            Formula(Method.APART),
            Formula(Method.PAIRED, pair_tokens=pair_tokens),
            Formula(Method.JOINED),
            Formula(Method.TEMPLATED),
            Formula(Method.APART, lower_cases=True),
            Formula(Method.JOINED, lower_cases=True),
        )
        for formula in candidates:
            totals = [await self._total_by(formula, scoring, caller) for scoring in scorings]
            if all(totals) and totals == usages:
                return formula
        return (
            f"No known way of joining a query and a document gives the usage reported, {usages}. "
        )

    async def _total_by(self, formula: Formula, scoring: Scoring, caller: Caller) -> int | None:
        """Give the usage that a formula predicts, or None if its template is missing."""
        try:
            count = await self.tokenizing.counter.count(formula.prompts(scoring), caller)
        except Refusal as refusal:
            if refusal.blames_client:
                return None
            raise
        return sum(formula.lengths(count.prompts, scoring.empty_documents))
