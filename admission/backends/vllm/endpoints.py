"""vLLM's APIs, each as its reader paired with its counter."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from admission.apis import envelopes
from admission.apis.common import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES
from admission.backends.probe import Site
from admission.backends.vllm.releases import Release
from admission.backends.vllm.retrieval import Retrieval
from admission.core.count import LOOSE
from admission.core.errors import invalid, uncountable
from admission.core.job import Caller, Job, Read
from admission.core.jsonbody import JsonObject, parse_json
from admission.core.server import Api, Cuts, Endpoint, Identity, PendingCount
from admission.counting.prompts import Chat, Prompt
from admission.counting.readers import chat, cohere, messages, pooling, responses, scoring
from admission.counting.readers.fields import check_fields
from admission.counting.tokenizing import Tokenizing, as_counted

Form = TypeVar("Form")
Show = Callable[[Job[Form], Caller], Awaitable[str]]
POOLING_APIS = (EMBEDDINGS, pooling.POOLING_API, pooling.CLASSIFY_API)
INVOCATIONS = Api(
    name="/invocations",
    envelope=envelopes.openai,
    content=tuple(
        field
        for api in (CHAT, COMPLETIONS, pooling.POOLING_API, scoring.RERANK_API, scoring.SCORE_API)
        for field in api.content
    ),
    answer=("choices", "data", "results"),
)


class _Invoked(NamedTuple):
    """A job, bound to whichever API it turned out to be for."""

    count_it: Callable[[Caller], PendingCount]
    show_it: Callable[[Caller], Awaitable[str]]


@dataclass(frozen=True)
class Maker:
    """Makes the endpoints of a server that has vLLM's fields."""

    site: Site
    identity: Identity
    cuts: Cuts

    def __call__(
        self,
        api: Api,
        read: Read[Form],
        count: Callable[[Job[Form], Caller], PendingCount],
        show: Show[Form] | None,
    ) -> Endpoint[Form]:
        def checked(body: JsonObject) -> Job[Form]:
            check_fields(body, self.site.settings.logits_processor_pattern)
            return read(body)

        return Endpoint(api, self.identity, parse_json, checked, count, show, self.cuts)


def endpoints(
    make: Maker, engine: Tokenizing, retrieval: Retrieval, release: Release
) -> list[Endpoint[Any]]:
    show = engine.show if release.shows_prompts else as_counted

    def pooled(api: Api) -> Endpoint[Prompt]:
        read = _unless(release.miscounts_chat, pooling.read)
        return make(api, read, partial(retrieval.count_pooling, api.name), show)

    read_responses = partial(responses.read, support=release.responses_support())
    read_pairs, count_pairs = retrieval.read_scoring, retrieval.count_scoring
    listed: list[Endpoint[Any]] = [
        make(CHAT, _unless(release.miscounts_chat, chat.read), engine.count, show),
        make(chat.BATCH_API, _unless(release.miscounts_chat, chat.read_batch), engine.count, show),
        make(COMPLETIONS, chat.read_completion, engine.count, show),
        make(RESPONSES, _unless(release.miscounts_responses, read_responses), engine.count, show),
        make(MESSAGES, _unless(release.miscounts_messages, messages.read), engine.count, show),
        *map(pooled, POOLING_APIS),
        make(
            scoring.RERANK_API,
            partial(read_pairs, scoring.read_rerank),
            count_pairs,
            retrieval.show_scoring,
        ),
        make(
            scoring.SCORE_API,
            partial(read_pairs, scoring.read_score),
            count_pairs,
            retrieval.show_scoring,
        ),
        make(cohere.API, retrieval.read_cohere, retrieval.count_cohere, None),
    ]
    # /invocations has its own limit on what it pools, so that is learnt there.
    as_pooling = replace(pooled(INVOCATIONS), api=pooling.POOLING_API)
    return [*listed, invoking(make, [*listed, as_pooling], retrieval.generates)]


def invoking(
    make: Maker, others: list[Endpoint[Any]], generates: Callable[[], bool]
) -> Endpoint[_Invoked]:
    by_api = {endpoint.api: endpoint for endpoint in others}

    def read(body: JsonObject) -> Job[_Invoked]:
        endpoint = by_api[_api_of(body, generates="messages" not in body or generates())]
        job = endpoint.read(body)
        show = endpoint.show or as_counted
        return job.of([_Invoked(partial(endpoint.count, job), partial(show, job))])

    return make(
        INVOCATIONS,
        read,
        lambda job, caller: job.prompts[0].count_it(caller),
        lambda job, caller: job.prompts[0].show_it(caller),
    )


def _api_of(body: JsonObject, *, generates: bool) -> Api:
    """/invocations runs a body as the first API whose schema it fits, so it must suit only one."""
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


def _unless(miscounts: Callable[[JsonObject], bool], read: Read[Prompt]) -> Read[Prompt]:
    """The reader, with slack for a chat that an old release counts otherwise than it runs."""

    def reader(body: JsonObject) -> Job[Prompt]:
        job = read(body)
        first = job.prompts[0]
        is_off = isinstance(first, Chat) and miscounts(first.request)
        return replace(job, slack=LOOSE) if is_off else job

    return reader
