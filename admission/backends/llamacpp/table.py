"""llama.cpp's server: how it is recognised, and its routes."""

from dataclasses import replace
from functools import partial

from admission.apis import common, envelopes
from admission.backends.llamacpp import readers
from admission.backends.llamacpp.counter import LlamaCounter, context_length_in
from admission.backends.llamacpp.endpoints import (
    EmbeddingEndpoint,
    GeneratingEndpoint,
    RerankEndpoint,
)
from admission.backends.llamacpp.readers import Call
from admission.backends.probe import Kind, Look
from admission.core.api import Api
from admission.core.endpoint import Identity
from admission.core.errors import not_ready
from admission.core.job import Caller, Reader
from admission.core.jsonbody import JsonObject
from admission.core.limits import UNLIMITED
from admission.core.server import Diagnosis, Server
from admission.counting.calls import CountingCalls
from admission.counting.samples import TEXTS

_CHAT = replace(
    common.CHAT,
    patterns=(common.CHAT.name, "/chat/completions", "/api/chat"),
    text_fields=("messages", "tools"),
)
_COMPLETIONS = replace(common.COMPLETIONS, text_fields=("prompt",))
_NATIVE_COMPLETION = replace(
    _COMPLETIONS,
    name="/completion",
    patterns=("/completion", "/completions"),
    answer_keys=("content",),
    usage_key="tokens_evaluated",
    sample=None,
)
_RESPONSES = replace(common.RESPONSES, patterns=(common.RESPONSES.name, "/responses"))
_EMBEDDINGS = replace(
    common.EMBEDDINGS,
    patterns=(common.EMBEDDINGS.name, "/embeddings", "/embedding"),
    text_fields=("input", "content"),
    answer_keys=("data", "embedding"),
)
_RERANK = Api(
    "/rerank",
    envelopes.openai,
    patterns=("/rerank", "/reranking"),
    text_fields=("query", "documents", "texts"),
    answer_keys=("results", "score"),
)
_GENERATING: dict[Api, Reader[Call]] = {
    _CHAT: readers.read_chat,
    _COMPLETIONS: readers.read_completion,
    _NATIVE_COMPLETION: readers.read_native,
    _RESPONSES: readers.read_responses,
    common.MESSAGES: readers.read_messages,
}
_HELPERS = (
    *common.HELPERS,
    common.helper("/apply-template"),
    common.helper("/input_tokens"),
    common.helper("/api/show"),
    common.helper("/props", manages=True),
    common.helper("/lora-adapters", manages=True),
    common.helper("/models/load", manages=True),
    common.helper("/models/unload", manages=True),
    common.helper("/slots/{id}", "/slots/*", manages=True),
)
_SIGNATURE_KEYS = ("model_path", "chat_template", "build_info")


async def _signature(look: Look) -> object:
    if not await look.owned_by("llamacpp"):
        return None
    props = await _read_props(look)
    return context_length_in(props), [props.get(key) for key in _SIGNATURE_KEYS]


async def _table(look: Look, identity: Identity) -> Server:
    health = await look.get("/health")
    if health.status >= 500:
        raise not_ready(f"llama.cpp's {look.origin}/health answered {health.status}")
    calls = CountingCalls(look.site.client, look.origin)
    model_len = context_length_in(await _read_props(look))

    counter = LlamaCounter(calls)
    diagnoses: tuple[Diagnosis, ...] = ()
    # A router has no length of its own, and would load a model in order to be tested.
    is_router = model_len is None
    if not is_router:
        first_card = (await look.model_cards())[0]
        trained_len = (first_card.get("meta") or {}).get("n_ctx_train")
        counter = LlamaCounter(calls, trained_len or UNLIMITED)
        diagnoses = (await identity.facts.learn("tested", partial(_test, counter)),)

    generating = [
        GeneratingEndpoint(api, reader, identity, counter, may_run=look.site.may_run)
        for api, reader in _GENERATING.items()
    ]
    return KIND.server(
        identity,
        dict.fromkeys(await look.model_lengths(), model_len),
        *generating,
        EmbeddingEndpoint(_EMBEDDINGS, identity, counter),
        RerankEndpoint(_RERANK, identity, counter),
        *_HELPERS,
        model_len=model_len,
        diagnoses=diagnoses,
    )


async def _read_props(look: Look) -> JsonObject:
    props = await look.get("/props")
    if props.status in (401, 403):
        raise not_ready(f"llama.cpp's {look.origin}/props wants a key; pass --upstream-api-key")
    return props.body


async def _test(counter: LlamaCounter) -> Diagnosis:
    """Raise unless /tokenize gives a longer text more tokens."""
    prompts = [Call("/tokenize", {"content": text}) for text in ("a", TEXTS[0])]
    measurement = await counter.count(prompts, Caller()).finish()
    short, longer = measurement.count.prompts
    if not 0 < short < longer:
        origin = counter.calls.origin
        raise not_ready(f"llama.cpp's {origin}/tokenize does not count what it is sent")
    return Diagnosis("ok", "tokenizer", "counts come from /tokenize")


KIND = Kind(
    "llama.cpp",
    "llama.cpp",
    apis=(*_GENERATING, _EMBEDDINGS, _RERANK, *(helper.api for helper in _HELPERS)),
    closed=("/infill", "/audio/transcriptions", "/audio/speech"),
    signature=_signature,
    table=_table,
)
