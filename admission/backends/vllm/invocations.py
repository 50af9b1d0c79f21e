"""SageMaker's /invocations, which runs a body as the first API whose schema it fits."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from admission.apis import envelopes
from admission.apis.common import CHAT, COMPLETIONS
from admission.backends.vllmstyle import Shared
from admission.core.api import Api
from admission.core.count import Count
from admission.core.endpoint import Endpoint, PendingCount
from admission.core.errors import Refusal, invalid, uncountable
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, object_or_empty
from admission.counting.calls import CountingCalls
from admission.counting.readers.pooling import POOLING_API
from admission.counting.readers.scoring import RERANK_API, RERANK_SHAPE, SCORE_API, SCORE_SHAPES

_APIS = (CHAT, COMPLETIONS, POOLING_API, RERANK_API, SCORE_API)
_DECISION_SHAPE = ("state", "questions")
INVOCATIONS = Api(
    name="/invocations",
    envelope=envelopes.openai,
    text_fields=(*(field for api in _APIS for field in api.text_fields), *_DECISION_SHAPE),
    answer_keys=("choices", "data", "results", "answers"),
)


class Invoked(NamedTuple):
    """A job, and the endpoint that it turned out to be for."""

    endpoint: Endpoint[Any]
    job: Job[Any]


class InvocationsEndpoint(Endpoint[Invoked]):
    """It hands each body to the endpoint of the API that the server will take it for."""

    def __init__(
        self,
        shared: Shared,
        calls: CountingCalls | None,
        *,
        chats: Endpoint[Any],
        completions: Endpoint[Any],
        pooling: Endpoint[Any],
        rerank: Endpoint[Any],
        score: Endpoint[Any],
        decisions: Endpoint[Any] | None = None,
    ) -> None:
        """With no `calls` there is no server to ask, and the model is taken to generate."""
        super().__init__(INVOCATIONS, shared.identity, shared.cuts)
        self._calls = calls
        self._chats = chats
        self._completions = completions
        self._pooling = pooling
        self._rerank = rerank
        self._score = score
        self._decisions = decisions
        self._generates = True

    async def prepare(self, caller: Caller) -> None:
        if self._calls is None:
            return
        ask = partial(_ask_if_it_generates, self._calls, caller)
        self._generates = await self.identity.facts.learn("generates", ask)
        if self._generates:
            await self._chats.prepare(caller)
        else:
            # If the model cannot score, only a body that asks it to is refused, when it is counted.
            with suppress(Refusal):
                await self._rerank.prepare(caller)
                await self._score.prepare(caller)

    def parse(self, body: bytes, content_type: str) -> JsonObject:
        parsed = super().parse(body, content_type)
        if self._decisions and _has_all(parsed, _DECISION_SHAPE):
            return self._decisions.parse(body, content_type)
        return parsed

    def read(self, body: JsonObject) -> Job[Invoked]:
        endpoint = self._endpoint_for(body)
        job = endpoint.read(body)
        return job.with_prompts([Invoked(endpoint, job)])

    def count(self, job: Job[Invoked], caller: Caller) -> PendingCount:
        (invoked,) = job.prompts
        return invoked.endpoint.count(invoked.job, caller)

    async def show(self, job: Job[Invoked], caller: Caller) -> str:
        (invoked,) = job.prompts
        return await invoked.endpoint.show(invoked.job, caller)

    def check_reply(self, count: Count, payload: bytes) -> None:
        if self._decisions and "answers" in object_or_empty(payload):
            self._decisions.check_reply(count, payload)

    def may_cut(self, job: Job[Invoked]) -> bool:
        is_decision = job.param == "state"
        return is_decision or super().may_cut(job)

    def _endpoint_for(self, body: JsonObject) -> Endpoint[Any]:
        """Find the one API whose fields a body has. With those of two, either might run."""
        by_fields: dict[tuple[str, ...], Endpoint[Any]] = {
            ("messages",): self._chats if self._generates else self._pooling,
            ("prompt",): self._completions,
            ("input",): self._pooling,
            ("data",): self._pooling,
            RERANK_SHAPE: self._rerank,
            **dict.fromkeys(SCORE_SHAPES, self._score),
        }
        if self._decisions:
            by_fields[_DECISION_SHAPE] = self._decisions
        present = [fields for fields in by_fields if _has_all(body, fields)]
        if not present:
            raise invalid("The body has no `messages`, `prompt`, `input`, or query with documents.")
        if len(present) > 1:
            first, second = present[:2]
            raise uncountable(second[-1], f"the body also has `{first[0]}`, and either may run")
        return by_fields[present[0]]


def _has_all(body: JsonObject, fields: tuple[str, ...]) -> bool:
    return all(body.get(field) is not None for field in fields)


async def _ask_if_it_generates(calls: CountingCalls, caller: Caller) -> bool:
    """Send an empty body, which runs nothing, and is a 404 on a route that the model lacks."""
    answer = await calls.send("/v1/completions", b"{}", caller)
    return answer.status != 404
