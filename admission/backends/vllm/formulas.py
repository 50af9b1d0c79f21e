"""The ways in which a scoring model makes prompts of a query and a document."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from admission.core.count import Count
from admission.core.endpoint import Measurement, PendingCount
from admission.core.errors import Refusal
from admission.core.inputs import would_keep
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject
from admission.counting.prompts import Chat, Prompt, Text
from admission.counting.readers.scoring import Scoring, Side
from admission.counting.tokenizing import Tokenizing


class Method(Enum):
    # A bi-encoder: each query and each document is a prompt of its own.
    APART = auto()
    # A cross-encoder: the two are tokenized apart, and special tokens are put around them.
    PAIRED = auto()
    # A language model with no template: the two are joined as text.
    JOINED = auto()
    # Any model that is run with a template for scoring.
    TEMPLATED = auto()


@dataclass(frozen=True)
class Formula:
    """How one model makes its prompts."""

    method: Method
    # The special tokens around a pair.
    pair_tokens: int = 0
    # The model's Sentence Transformers config has the text lower-cased, which /tokenize never does.
    lower_cases: bool = False

    def prompts(self, scoring: Scoring) -> list[Prompt]:
        """Give what must be counted, in the order that `lengths` expects."""
        queries = scoring.queries.texts
        documents = scoring.documents.texts
        match self.method:
            case Method.APART:
                return [self._whole(text) for text in (*queries, *documents)]
            case Method.PAIRED:
                return [*map(_bare, queries), *map(self._second_half, documents)]
            case Method.JOINED:
                return [self._whole(query + document) for query, document in _pairs(scoring)]
            case Method.TEMPLATED:
                return [_templated(query, document, scoring) for query, document in _pairs(scoring)]

    def lengths(self, counted: Sequence[int], empty_documents: Sequence[bool]) -> list[int]:
        """Give the length of each prompt that runs, from the counts of `prompts`."""
        if self.method is not Method.PAIRED:
            return list(counted)
        query_count = len(counted) - len(empty_documents)
        queries = counted[:query_count]
        documents = counted[query_count:]
        lengths = []
        for index, is_empty in enumerate(empty_documents):
            special_tokens = 0 if is_empty else self.pair_tokens
            lengths.append(queries[index % query_count] + documents[index] + special_tokens)
        return lengths

    def _second_half(self, document: str) -> Text:
        if document:
            return _bare(document)
        # An empty document makes no pair, and leaves the query to stand alone.
        return self._whole("")

    def _whole(self, text: str) -> Text:
        if self.lower_cases:
            text = text.lower()
        return Text(text, add_special_tokens=True)


def count_scoring(
    tokenizing: Tokenizing, formula: Formula, scoring: Scoring, caller: Caller
) -> PendingCount:
    """Begin to count a request that scores."""
    if formula.method in (Method.JOINED, Method.TEMPLATED):  # each pair is tokenized whole
        caller.expansion_limit.spend(sum(len(query) for query, _ in _pairs(scoring)) // 2)
    prompts = tokenizing.count(formula.prompts(scoring), caller)
    cut_sides = []
    for side in scoring.queries, scoring.documents:
        if side.keep > 0:
            alone = tokenizing.count([_bare(text) for text in side.texts], caller)
            cut_sides.append((replace(side, texts=[]), alone))
    counting = _ScoringCount(
        formula,
        prompts,
        cut_sides,
        query_field=scoring.queries.field,
        query_count=len(scoring.queries.texts),
        document_field=scoring.documents.field,
        empty_documents=scoring.empty_documents,
    )
    weight = prompts.weight + sum(alone.weight for _, alone in cut_sides)
    return PendingCount(weight, counting.finish)


@dataclass(frozen=True)
class _ScoringCount:
    """A count in the making. It keeps no text, since it outlives the parsed body."""

    formula: Formula
    prompts: PendingCount
    # Each side that a field of the request would cut, and the count of its texts alone.
    cut_sides: list[tuple[Side, PendingCount]]
    query_field: str
    query_count: int
    document_field: str
    empty_documents: list[bool]

    async def finish(self) -> Measurement:
        measurement = await self.prompts.finish()
        count = measurement.count
        refusal = None
        if not count.is_lower_bound:
            count = count.resized(self.formula.lengths(count.prompts, self.empty_documents))
            refusal = await self._refusal_of_a_cut_side()
        name = self._name_of_longest(count)
        return replace(measurement, count=count, refusal=refusal, name_of_longest=name)

    async def _refusal_of_a_cut_side(self) -> Refusal | None:
        for side, alone in self.cut_sides:
            count = (await alone.finish()).count
            if count.longest <= side.keep:
                continue
            name = side.field
            if len(count.prompts) > 1 or side.field == self.document_field:
                name = f"{side.field}[{count.index_of_longest}]"
            return would_keep(side.cut_by, side.keep, count.longest, name)
        return None

    def _name_of_longest(self, count: Count) -> str:
        index = count.index_of_longest
        method = self.formula.method
        # A lower bound is of one half of a pair, since the halves were never put together.
        queries_come_first = method is Method.APART or (
            method is Method.PAIRED and count.is_lower_bound
        )
        if not queries_come_first:
            return f"{self.document_field}[{index}]"
        if index >= self.query_count:
            return f"{self.document_field}[{index - self.query_count}]"
        if self.query_count > 1:
            return f"{self.query_field}[{index}]"
        return self.query_field


def _bare(text: str) -> Text:
    return Text(text, add_special_tokens=False)


def _pairs(scoring: Scoring) -> Iterator[tuple[str, str]]:
    queries = scoring.queries.texts
    for index, document in enumerate(scoring.documents.texts):
        yield queries[index % len(queries)], document


def _templated(query: str, document: str, scoring: Scoring) -> Chat:
    request: JsonObject = {
        "messages": [
            {"role": "query", "content": query},
            {"role": "document", "content": document},
        ],
        "add_generation_prompt": False,
        "add_special_tokens": True,
    }
    if scoring.template_kwargs:
        request["chat_template_kwargs"] = scoring.template_kwargs
    return Chat(request)
