"""No server at all: `check --offline` counts every API with the tokenizer alone."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from admission.apis import common
from admission.apis.reading import in_the_form_of
from admission.backends.kinds import COUNTED_APIS
from admission.backends.notokenize import READERS
from admission.backends.probe import Site
from admission.backends.shim import table as shim
from admission.backends.shim.health import ShimHealth
from admission.backends.shim.loader import ShimFile, load_shim
from admission.backends.shim.rendering import Shim
from admission.backends.vllm.formulas import Formula, Method, count_scoring
from admission.backends.vllm.invocations import InvocationsEndpoint
from admission.backends.vllmstyle import Shared, TokenizedEndpoint, VllmStyleEndpoint
from admission.core.api import Api
from admission.core.count import LOOSE
from admission.core.endpoint import Cuts, Endpoint, Identity, PendingCount
from admission.core.job import Caller, Job, Reader
from admission.core.jsonbody import JsonObject
from admission.core.limits import UNLIMITED
from admission.core.server import Server, rows
from admission.counting.estimatingcounter import EstimatingCounter
from admission.counting.prompts import Prompt
from admission.counting.readers import chat, cohere, messages, pooling, responses, scoring
from admission.counting.readers.scoring import Scoring
from admission.counting.tokenizing import Tokenizing, windows


def _read_ollama_chat(body: JsonObject) -> Job[Prompt]:
    with in_the_form_of("Ollama chat", "messages"):
        for message in body["messages"]:
            for call in message.get("tool_calls") or ():
                call["function"]["arguments"] = json.dumps(call["function"].get("arguments"))
    return chat.read(body)


def _read_ollama_generate(body: JsonObject) -> Job[Prompt]:
    if body.get("raw"):
        return chat.read_completion(body)
    turns = [{"role": "user", "content": body.get("prompt") or " "}]
    if body.get("system"):
        turns.insert(0, {"role": "system", "content": body["system"]})
    return chat.read({"messages": turns})


def _read_ollama_old_embed(body: JsonObject) -> Job[Prompt]:
    return pooling.read({"input": body.get("prompt")})


_NEWEST_SUPPORT = responses.Support(tool_search=True, multi_agent=True)
_VLLM_READERS: dict[str, Reader[Prompt]] = {api.name: reader for api, reader in READERS.items()} | {
    "/v1/responses": partial(responses.read, support=_NEWEST_SUPPORT),
    "/v1/messages": messages.read,
}
# These leave some fields out, so what they render says nothing of what a model would read.
_ROUGH_READERS: dict[str, Reader[Prompt]] = {
    "/v2/embed": cohere.read,
    "/api/chat": _read_ollama_chat,
    "/api/generate": _read_ollama_generate,
    "/api/embed": pooling.read,
    "/api/embeddings": _read_ollama_old_embed,
    "/completion": chat.read_completion,
}


class _OfflineEndpoint(TokenizedEndpoint):
    """Its counts are estimates, since no server has confirmed them."""

    def __init__(self, api: Api, shared: Shared) -> None:
        super().__init__(api, (_VLLM_READERS | _ROUGH_READERS)[api.name], shared)
        self.needs_skeletons = api.name in _VLLM_READERS

    def read(self, body: JsonObject) -> Job[Prompt]:
        return replace(super().read(body), slack=LOOSE)


class _OfflineScoringEndpoint(VllmStyleEndpoint[Scoring]):
    """Only a server can show how it scores. A pair is the longer prompt of the usual two."""

    needs_skeletons = False

    def __init__(self, api: Api, reader: Reader[Scoring], shared: Shared, pair_tokens: int) -> None:
        super().__init__(api, reader, shared)
        self._formula = Formula(Method.PAIRED, pair_tokens)

    def read(self, body: JsonObject) -> Job[Scoring]:
        return replace(super().read(body), slack=LOOSE)

    def count(self, job: Job[Scoring], caller: Caller) -> PendingCount:
        return count_scoring(self.tokenizing, self._formula, job.prompts[0], caller)

    async def show(self, job: Job[Scoring], caller: Caller) -> str:
        return repr(job.prompts)  # /invocations asks, and all of it is taken to be read


def without_a_server(site: Site) -> Server:
    """Make the table that stands for a server."""
    assert site.tokenizer
    settings = site.settings
    identity = Identity("offline", site.engine, None)
    model_len = settings.max_model_len or UNLIMITED
    counter = EstimatingCounter(site.tokenizer)
    shared = Shared(site, identity, Cuts.NEVER, Tokenizing(counter, windows({}, model_len)))
    routes = rows(*_endpoints(shared, site.tokenizer.pair_tokens))
    server = Server(
        "offline", "the server", identity, site.engine, {}, routes, model_len, counter=counter
    )
    if not settings.shim:
        return server
    file = load_shim(settings.shim, settings.shim_config)
    health = _as_configured(file, settings.max_model_len)
    return shim.in_front_of(site, server, Shim(file, health, settings.shim_context_slack), identity)


def _endpoints(shared: Shared, pair_tokens: int) -> list[Endpoint[Any]]:
    # Where two kinds share a path, the first has its usual fields, so it must be listed last.
    readable = [api for api in reversed(COUNTED_APIS) if api.name in _VLLM_READERS | _ROUGH_READERS]
    by_api = {api: _OfflineEndpoint(api, shared) for api in readable}
    rerank = _OfflineScoringEndpoint(scoring.RERANK_API, scoring.read_rerank, shared, pair_tokens)
    score = _OfflineScoringEndpoint(scoring.SCORE_API, scoring.read_score, shared, pair_tokens)
    invocations = InvocationsEndpoint(
        shared,
        None,
        chats=by_api[common.CHAT],
        completions=by_api[common.COMPLETIONS],
        pooling=by_api[pooling.POOLING_API],
        rerank=rerank,
        score=score,
    )
    return [*by_api.values(), rerank, score, invocations]


def _as_configured(file: ShimFile, model_len: int | None) -> ShimHealth:
    """Give what the shim would report, if it ran with its config and none of its variables."""
    contract = file.contract
    images = None
    if file.config.get("image") and file.has("extract_images"):
        images = {"max_images": 4, **file.config["image"]}
    return ShimHealth.read(
        {
            "model": contract.model,
            "max_state_tokens": contract.max_state_tokens,
            "vllm_max_model_len": model_len,
            "selector": getattr(contract, "selector", None),
            "state_cap": getattr(contract, "state_cap", None),
            "images": images,
        }
    )
