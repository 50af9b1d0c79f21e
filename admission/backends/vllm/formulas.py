"""The ways in which a scoring model makes prompts of a query and a document."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from admission.core.inputs import would_keep
from admission.core.job import Caller
from admission.core.limits import Limits
from admission.core.server import Measurement, PendingCount
from admission.counting.prompts import Chat, Prompt, Text
from admission.counting.readers.scoring import Scoring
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
    method: Method
    # The special tokens around a pair.
    pair_tokens: int = 0
    # The model's Sentence Transformers config has the text lower-cased, which /tokenize never does.
    lower_cases: bool = False

    def prompts(self, scoring: Scoring) -> list[Prompt]:
        """What must be counted, in the order that `lengths` expects."""
        queries, documents = scoring.queries.texts, scoring.documents.texts
        if self.method is Method.APART:
            return [Text(self._cased(text), True) for text in (*queries, *documents)]
        if self.method is Method.PAIRED:
            # An empty document makes no pair, and leaves the query to stand alone.
            return [
                *(Text(query, False) for query in queries),
                *(Text(one, False) if one else Text("", True) for one in documents),
            ]
        if self.method is Method.JOINED:
            return [Text(self._cased(query + one), True) for query, one in _pairs(scoring)]
        return [_templated(*pair, scoring) for pair in _pairs(scoring)]

    def lengths(self, counted: Sequence[int], empty: Sequence[bool]) -> tuple[int, ...]:
        """The length of each prompt that runs. `empty` says which documents are empty."""
        if self.method is not Method.PAIRED:
            return tuple(counted)
        queries, documents = counted[: -len(empty)], counted[-len(empty) :]
        return tuple(
            queries[index % len(queries)] + document + (0 if alone else self.pair_tokens)
            for index, (document, alone) in enumerate(zip(documents, empty, strict=True))
        )

    def _cased(self, text: str) -> str:
        return text.lower() if self.lower_cases else text


def score_tally(
    engine: Tokenizing, formula: Formula, scoring: Scoring, caller: Caller
) -> PendingCount:
    """The closures keep no text, since they outlive the parsed body."""
    if formula.method in (Method.JOINED, Method.TEMPLATED):  # each pair is tokenized whole
        caller.allowance.spend(sum(len(query) for query, _ in _pairs(scoring)) // 2)
    whole = engine.tally(formula.prompts(scoring), caller)
    empty = [not text for text in scoring.documents.texts]
    queries, documents = scoring.queries.field, scoring.documents.field
    asked = len(scoring.queries.texts)
    # Each side that a switch may cut, and the count of its texts alone.
    cuts = [
        (replace(side, texts=[]), engine.tally([Text(one, False) for one in side.texts], caller))
        for side in (scoring.queries, scoring.documents)
        if side.keep > 0
    ]

    def name_side(index: int) -> str:
        if index >= asked:
            return f"{documents}[{index - asked}]"
        return f"{queries}[{index}]" if asked > 1 else queries

    async def check_sides(limits: Limits) -> None:
        for side, tally in cuts:
            if (bare := (await tally.finish()).count).longest > side.keep:
                several = len(bare.prompts) > 1 or side.field == documents
                name = (
                    f"{side.field}[{bare.prompts.index(bare.longest)}]" if several else side.field
                )
                raise would_keep(side.cut_by, side.keep, bare.longest, name)

    async def finish() -> Measurement:
        measure = await whole.finish()
        if not (count := measure.count).at_least:
            lengths = formula.lengths(count.prompts, empty)
            measure = replace(measure, count=count.resized(lengths), check=check_sides)
        apart = formula.method is Method.APART or (
            count.at_least and formula.method is Method.PAIRED
        )
        return replace(measure, label=name_side if apart else f"{documents}[{{}}]".format)

    return PendingCount(whole.weight + sum(tally.weight for _, tally in cuts), finish)


def _pairs(scoring: Scoring) -> Iterator[tuple[str, str]]:
    queries = scoring.queries.texts
    for index, document in enumerate(scoring.documents.texts):
        yield queries[index % len(queries)], document


def _templated(query: str, document: str, scoring: Scoring) -> Chat:
    request = {
        "messages": [
            {"role": "query", "content": query},
            {"role": "document", "content": document},
        ],
        "add_generation_prompt": False,
        "add_special_tokens": True,
    }
    kwargs = scoring.template_kwargs
    return Chat({**request, "chat_template_kwargs": kwargs} if kwargs else request)
