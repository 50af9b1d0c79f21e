"""vLLM's APIs, each as its reader paired with its counter."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from admission.backends.probe import Site
from admission.backends.vllm.readers import (
    chat,
    cohere,
    completions,
    invocations,
    messages,
    pooling,
    responses,
    scoring,
)
from admission.backends.vllm.readers.fields import check_fields
from admission.backends.vllm.releases import Release
from admission.backends.vllm.retrieval import Retrieval
from admission.backends.vllm.tokenizing import Tokenizing
from admission.core.count import LOOSE
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, parse_json
from admission.core.server import Api, Cuts, Endpoint, Identity, Tally
from admission.tokenizer.prompts import Chat, Prompt
from admission.wire.apis import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES

Form = TypeVar("Form")
Read = Callable[[JsonObject], Job[Form]]
# A job that has been bound to the counter of whichever API it turned out to be for.
Bound = Callable[[Caller], Tally]

POOLING_APIS = (EMBEDDINGS, pooling.POOLING_API, pooling.CLASSIFY_API)


@dataclass(frozen=True)
class Maker:
    """Makes the endpoints of a server that has vLLM's fields."""

    site: Site
    identity: Identity
    cuts: Cuts

    def __call__(
        self, api: Api, read: Read[Form], count: Callable[[Job[Form], Caller], Tally]
    ) -> Endpoint[Form]:
        def checked(body: JsonObject) -> Job[Form]:
            check_fields(body, self.site.settings.logits_processor_pattern)
            return read(body)

        return Endpoint(api, self.identity, parse_json, checked, count, self.cuts)


def endpoints(
    make: Maker, engine: Tokenizing, retrieval: Retrieval, release: Release, weights: str
) -> list[Endpoint[Any]]:
    def pooled(api: Api) -> Endpoint[Prompt]:
        read = _unless(release.miscounts_chat, pooling.read)
        return make(api, read, partial(retrieval.count_pooling, api.name))

    read_responses = partial(responses.read, support=release.responses_support(weights))
    listed: list[Endpoint[Any]] = [
        make(CHAT, _unless(release.miscounts_chat, chat.read), engine.count),
        make(chat.BATCH_API, _unless(release.miscounts_chat, chat.read_batch), engine.count),
        make(COMPLETIONS, completions.read, engine.count),
        make(RESPONSES, _unless(release.miscounts_responses, read_responses), engine.count),
        make(MESSAGES, _unless(release.miscounts_messages, messages.read), engine.count),
        *map(pooled, POOLING_APIS),
        *(
            make(api, partial(retrieval.read_scoring, read), retrieval.count_scoring)
            for api, read in (
                (scoring.RERANK_API, scoring.read_rerank),
                (scoring.SCORE_API, scoring.read_score),
            )
        ),
        make(cohere.API, retrieval.read_cohere, retrieval.count_cohere),
    ]
    # /invocations has its own limit on what it pools, so that is learnt there.
    as_pooling = replace(pooled(invocations.API), api=pooling.POOLING_API)
    return [*listed, invoking(make, [*listed, as_pooling], retrieval.generates)]


def invoking(
    make: Maker, others: list[Endpoint[Any]], generates: Callable[[], bool]
) -> Endpoint[Bound]:
    by_api = {endpoint.api: endpoint for endpoint in others}

    def read(body: JsonObject) -> Job[Bound]:
        endpoint = by_api[invocations.api_of(body, generates="messages" not in body or generates())]
        job = endpoint.read(body)
        return job.of([partial(endpoint.count, job)])

    return make(invocations.API, read, lambda job, caller: job.prompts[0](caller))


def _unless(miscounts: Callable[[JsonObject], bool], read: Read[Prompt]) -> Read[Prompt]:
    """The reader, with slack for a chat that an old release counts otherwise than it runs."""

    def reader(body: JsonObject) -> Job[Prompt]:
        job = read(body)
        first = job.prompts[0]
        is_off = isinstance(first, Chat) and miscounts(first.request)
        return replace(job, slack=LOOSE) if is_off else job

    return reader
