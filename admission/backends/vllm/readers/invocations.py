"""SageMaker's /invocations, which runs a body as the first API whose schema it satisfies."""

from admission.backends.vllm.readers import pooling, scoring
from admission.core.errors import invalid, uncountable
from admission.core.jsonbody import JsonObject
from admission.core.server import Api
from admission.wire import envelopes
from admission.wire.apis import CHAT, COMPLETIONS


def api_of(body: JsonObject, *, generates: bool) -> Api:
    """Which schema is valid cannot be told from outside, so a body must suit only one."""
    shapes: list[tuple[tuple[str, ...], Api]] = [
        (("messages",), CHAT if generates else pooling.POOLING_API),
        (("prompt",), COMPLETIONS),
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


API = Api(
    name="/invocations",
    envelope=envelopes.openai,
    content=tuple(
        field
        for api in (CHAT, COMPLETIONS, pooling.POOLING_API, scoring.RERANK_API, scoring.SCORE_API)
        for field in api.content
    ),
    answer=("choices", "data", "results"),
)
