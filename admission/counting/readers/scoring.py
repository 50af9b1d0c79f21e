"""/rerank and /score, which weigh documents against a query."""

from dataclasses import dataclass, replace
from typing import Any

from admission.apis import envelopes
from admission.apis.reading import integer, texts
from admission.core.api import Api
from admission.core.errors import invalid, uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS
from admission.counting.prompts import Text
from admission.counting.readers.fields import switches_to_disable, truncation
from admission.counting.readers.pooling import padding_slack

# The fields that hold the queries and the documents, in each spelling that /score takes.
SCORE_SHAPES = (
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)
RERANK_SHAPE = ("query", "documents")


@dataclass(frozen=True, slots=True)
class Side:
    """The queries or the documents of a request."""

    field: str
    texts: list[str]
    # The field that would cut each of them, and the tokens that it keeps. 0 cuts nothing.
    cut_by: str
    keep: int


@dataclass(frozen=True, slots=True)
class Scoring:
    """There is one query for all the documents, or one for each."""

    queries: Side
    documents: Side
    template_kwargs: JsonObject

    @property
    def empty_documents(self) -> list[bool]:
        """Whether each document is empty."""
        return [not text for text in self.documents.texts]


def read_rerank(body: JsonObject) -> Job[Scoring]:
    """Read a request to /rerank."""
    if not isinstance(body.get("query"), str | dict):
        raise invalid("`query` must be a string.", "query")
    return _job(body, *RERANK_SHAPE)


def read_score(body: JsonObject) -> Job[Scoring]:
    """Read a request to /score."""
    shapes = [shape for shape in SCORE_SHAPES if all(body.get(name) is not None for name in shape)]
    if len(shapes) > 1:
        (_, first), (_, second) = shapes[:2]
        raise uncountable(second, f"the body also has `{first}`, and either may run")
    query_field, document_field = shapes[0] if shapes else SCORE_SHAPES[0]
    return _job(body, query_field, document_field)


def _job(body: JsonObject, query_field: str, document_field: str) -> Job[Scoring]:
    queries = _side(body, query_field, "max_tokens_per_query")
    documents = _side(body, document_field, "max_tokens_per_doc")
    if len(queries.texts) not in (1, len(documents.texts)):
        message = f"`{query_field}` must have one text, or one for each of `{document_field}`."
        raise invalid(message, query_field)
    kwargs = body.get("chat_template_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise invalid("`chat_template_kwargs` must be an object.", "chat_template_kwargs")
    if body.get("instruction") is not None:
        kwargs = {"instruction": body["instruction"], **kwargs}
    longest = max(queries.texts, key=len) + max(documents.texts, key=len)
    side_switches = {side.cut_by: None for side in (queries, documents) if side.keep > 0}
    return Job(
        [Scoring(queries, documents, kwargs)],
        document_field,
        truncation=truncation(body, [Text(longest, True)]),
        model=body.get("model"),
        slack=padding_slack(body),
        switches_to_disable=switches_to_disable(body) | side_switches,
        renamed={"prompt": document_field, "messages": document_field},
    )


def _side(body: JsonObject, field: str, cut_by: str) -> Side:
    value: Any = body.get(field)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict) and "content" in item for item in items):
        raise uncountable(field, "a model that scores images renders them in a form of its own")
    return Side(field, texts(value, field, MAX_INPUTS), cut_by, integer(body, cut_by) or 0)


RERANK_API = Api(
    name="/rerank",
    envelope=envelopes.openai,
    answer_keys=("results", "data"),
    text_fields=(*RERANK_SHAPE, "instruction"),
)
SCORE_API = replace(
    RERANK_API,
    name="/score",
    text_fields=(*(field for shape in SCORE_SHAPES for field in shape), "instruction"),
)
