"""SageMaker's /invocations, which runs a body as the first API whose schema it satisfies."""

from typing import Any

from admission.dialects import chat, completions, envelopes, pooling, scoring
from admission.errors import invalid, uncountable
from admission.jsonbody import JsonObject
from admission.model import Api, Job


def api_of(body: JsonObject, *, generates: bool) -> Api:
    """Which schema is valid cannot be told from outside, so a body must suit only one."""
    shapes: list[tuple[tuple[str, ...], Api]] = [
        (("messages",), chat.API if generates else pooling.POOLING_API),
        (("prompt",), completions.API),
        (("input",), pooling.POOLING_API),
        (("data",), pooling.POOLING_API),
        (scoring.RERANK_SHAPE, scoring.RERANK_API),
        *((shape, scoring.SCORE_API) for shape in scoring.SCORE_SHAPES),
    ]
    found = [(keys, api) for keys, api in shapes if all(body.get(key) is not None for key in keys)]
    if not found:
        raise invalid("The body has no `messages`, `prompt`, `input`, or query with documents.")
    if len(found) > 1:
        raise uncountable(
            found[1][0][-1], f"the body also has `{found[0][0][0]}`, and either may run"
        )
    return found[0][1]


def _read(body: JsonObject) -> Job[Any]:
    read = api_of(body, generates=True).read
    assert read
    return read(body)


API = Api(
    name="/invocations",
    envelope=envelopes.openai,
    read=_read,
    content=(
        *chat.API.content,
        *completions.API.content,
        *pooling.POOLING_API.content,
        *scoring.RERANK_API.content,
        *scoring.SCORE_API.content,
    ),
)
