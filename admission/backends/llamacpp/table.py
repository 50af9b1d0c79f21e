"""llama.cpp's server: how it is recognised, and its routes."""

from dataclasses import replace
from functools import partial

from admission.apis import common, envelopes
from admission.backends.copies import in_doubt
from admission.backends.llamacpp import readers
from admission.backends.llamacpp.counter import LlamaCounter, context_length_in
from admission.backends.llamacpp.endpoints import (
    EmbeddingEndpoint,
    GeneratingEndpoint,
    Readers,
    RerankEndpoint,
)
from admission.backends.llamacpp.readers import Call
from admission.backends.probe import Kind, Look
from admission.core.api import Api
from admission.core.endpoint import Identity
from admission.core.errors import not_ready
from admission.core.job import Caller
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
_GENERATING = {
    _CHAT: Readers(readers.read_chat, readers.read_chat_for_own_route),
    _COMPLETIONS: Readers(readers.read_completion),
    _NATIVE_COMPLETION: Readers(readers.read_native),
    _RESPONSES: Readers(readers.read_responses, readers.read_responses_for_own_route),
    common.MESSAGES: Readers(readers.read_messages, readers.read_messages_for_own_route),
}
# The build on which `make test-drift` has shown the copy of its Responses translation right.
# conda-forge's copy of it has no number.
_SHOWN_BUILD = ("b9222-", "b1-3c585b3")
_HELPERS = (
    *common.HELPERS,
    common.helper("/apply-template"),
    common.helper("/input_tokens"),
    common.helper("/v1/chat/completions/control"),
    common.helper("/v1/streams/lookup"),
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
        raise not_ready(f"llama.cpp's {look.origin}/health {health.summary}")
    calls = CountingCalls(look.site.client, look.origin)
    props = await _read_props(look)
    model_len = context_length_in(props)

    counter = LlamaCounter(calls)
    diagnoses: tuple[Diagnosis, ...] = ()
    # A router has no length of its own, and would load a model in order to be tested.
    is_router = model_len is None
    if not is_router:
        first_card = (await look.model_cards())[0]
        trained_len = (first_card.get("meta") or {}).get("n_ctx_train")
        counter = LlamaCounter(calls, trained_len or UNLIMITED)
        diagnoses = (await identity.facts.learn("tested", partial(_test, counter)),)

    readers_by_api = dict(_GENERATING)
    if not str(props.get("build_info")).startswith(_SHOWN_BUILD):
        copy = in_doubt(readers.read_responses, _RESPONSES.name)
        readers_by_api[_RESPONSES] = _GENERATING[_RESPONSES]._replace(usual=copy)
    generating = [
        GeneratingEndpoint(api, api_readers, identity, counter, may_run=look.site.may_run)
        for api, api_readers in readers_by_api.items()
    ]
    return KIND.server(
        identity,
        dict.fromkeys(await look.model_lengths(), model_len),
        *generating,
        EmbeddingEndpoint(_EMBEDDINGS, identity, counter),
        RerankEndpoint(_RERANK, identity, counter),
        *_HELPERS,
        model_len=model_len,
        tiny_count=("/tokenize", b'{"content": "ready"}'),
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
