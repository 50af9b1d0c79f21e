"""vLLM's counted routes, each with the reader of its API."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from admission.apis.common import COMPLETIONS
from admission.apis.decisions import OPENAI_DECISIONS, SYSTEM_ONE
from admission.backends.vllm import decisionreader
from admission.backends.vllm.conversations import ChatEndpoint, MessagesEndpoint, ResponsesEndpoint
from admission.backends.vllm.decisions import DecisionEndpoint
from admission.backends.vllm.embedding import CohereEndpoint, PoolingEndpoint
from admission.backends.vllm.invocations import INVOCATIONS, InvocationsEndpoint
from admission.backends.vllm.releases import Release
from admission.backends.vllm.scoring import ScoringEndpoint
from admission.backends.vllmstyle import Shared, TokenizedEndpoint
from admission.core.count import LOOSE
from admission.core.endpoint import Endpoint
from admission.core.job import Job, Reader
from admission.core.jsonbody import JsonObject
from admission.counting.prompts import Chat, Prompt
from admission.counting.readers import chat, pooling, scoring
from admission.counting.servercounter import ServerCounter


def endpoints(shared: Shared, counter: ServerCounter, release: Release) -> list[Endpoint[Any]]:
    """Make the endpoints of one release of vLLM."""
    calls = counter.remote.calls
    read_batch = _with_slack(chat.read_batch, release.miscounts_chat)
    read_pooling = _with_slack(pooling.read, release.miscounts_chat)

    chats = ChatEndpoint(shared, counter, release)
    completions = TokenizedEndpoint(COMPLETIONS, chat.read_completion, shared)
    rerank = ScoringEndpoint(scoring.RERANK_API, scoring.read_rerank, shared, calls)
    score = ScoringEndpoint(scoring.SCORE_API, scoring.read_score, shared, calls)
    invocations = InvocationsEndpoint(
        shared,
        calls,
        chats=chats,
        completions=completions,
        # /invocations has its own limit on what it pools, so that is learnt on its own path.
        pooling=PoolingEndpoint(INVOCATIONS, read_pooling, shared, calls),
        rerank=rerank,
        score=score,
        decisions=DecisionEndpoint(INVOCATIONS, decisionreader.read, shared, calls),
    )
    return [
        chats,
        TokenizedEndpoint(chat.BATCH_API, read_batch, shared),
        completions,
        ResponsesEndpoint(shared, counter, release),
        MessagesEndpoint(shared, counter, release),
        *(PoolingEndpoint(api, read_pooling, shared, calls) for api in pooling.APIS),
        rerank,
        score,
        CohereEndpoint(shared, calls),
        DecisionEndpoint(SYSTEM_ONE, decisionreader.read, shared, calls),
        DecisionEndpoint(OPENAI_DECISIONS, decisionreader.read_openai, shared, calls),
        invocations,
    ]


def _with_slack(reader: Reader[Prompt], miscounts: Callable[[JsonObject], bool]) -> Reader[Prompt]:
    """Give slack to a chat that an old release counts otherwise than it runs."""

    def read(body: JsonObject) -> Job[Prompt]:
        job = reader(body)
        first = job.prompts[0]
        if isinstance(first, Chat) and miscounts(first.request):
            return replace(job, slack=LOOSE)
        return job

    return read
