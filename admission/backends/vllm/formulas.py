"""The ways in which a scoring model makes prompts of a query and a document."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from admission.backends.tokenizing import PromptTally, Tokenizing
from admission.counting.prompts import Caller, Chat, Prompt, Text
from admission.dialects.scoring import Scoring, Side
from admission.errors import invalid
from admission.policy.inputs import would_keep
from admission.policy.limits import Count, Limits, Window

# Where each pair is tokenized whole, a long query is repeated for every document.
_MAX_JOINED_CHARS = 1 << 26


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
        size = sum(len(query) + len(document) for query, document in _pairs(scoring))
        if size > _MAX_JOINED_CHARS:
            message = f"The pairs hold {size} characters in all; the limit is {_MAX_JOINED_CHARS}."
            raise invalid(message, scoring.documents.field)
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


class ScoreTally(PromptTally):
    def __init__(
        self, backend: Tokenizing, formula: Formula, scoring: Scoring, caller: Caller, size: int
    ) -> None:
        super().__init__(backend, formula.prompts(scoring), caller, size)
        self._formula = formula
        self._empty = [not text for text in scoring.documents.texts]
        self._queries = len(scoring.queries.texts)
        self._fields = scoring.queries.field, scoring.documents.field
        # Each side that a switch may cut, without its texts, and the count of those alone.
        self._cuts = [
            (replace(side, texts=[]), PromptTally(backend, _bare(side), caller, size))
            for side in (scoring.queries, scoring.documents)
            if side.keep > 0
        ]
        self.weight += sum(tally.weight for _, tally in self._cuts)
        self._names_sides = formula.method is Method.APART

    async def finish(self) -> tuple[Count, Window]:
        count, window = await super().finish()
        if count.at_least:
            self._names_sides |= self._formula.method is Method.PAIRED
            return count, window
        lengths = self._formula.lengths(count.prompts, self._empty)
        return replace(count, prompts=lengths, total=sum(lengths)), window

    async def check_uncut(self, count: Count, limits: Limits) -> None:
        await super().check_uncut(count, limits)
        for side, tally in self._cuts:
            bare, _ = await tally.finish()
            if bare.longest > side.keep:
                name = f"{side.field}[{bare.prompts.index(bare.longest)}]"
                several = len(bare.prompts) > 1 or side.field == self._fields[1]
                raise would_keep(
                    side.cut_by, side.keep, bare.longest, name if several else side.field
                )

    def label(self, index: int) -> str:
        queries, documents = self._fields
        if not self._names_sides:
            return f"{documents}[{index}]"
        if index >= self._queries:
            return f"{documents}[{index - self._queries}]"
        return f"{queries}[{index}]" if self._queries > 1 else queries


def _bare(side: Side) -> list[Prompt]:
    return [Text(text, False) for text in side.texts]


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
