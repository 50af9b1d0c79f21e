"""llama.cpp's server: how it is recognised, and its routes."""

from dataclasses import replace
from functools import partial

from admission.apis import common, envelopes
from admission.backends.llamacpp import readers
from admission.backends.llamacpp.counting import SETTINGS, Counting
from admission.backends.llamacpp.readers import Call
from admission.backends.probe import Kind, Look
from admission.core.errors import not_ready
from admission.core.job import Caller, Job, Read
from admission.core.jsonbody import JsonObject, encode, parse_json
from admission.core.limits import UNLIMITED
from admission.core.server import Api, Cuts, Diagnosis, Endpoint, Identity, Server
from admission.counting.calls import CountingCalls
from admission.counting.samples import TEXTS

_NEWER_LIMIT = "max_completion_tokens"
_COMPLETIONS = replace(common.COMPLETIONS, content=("prompt",))
_GENERATING: dict[Api, Read[Call]] = {
    replace(
        common.CHAT,
        patterns=(common.CHAT.name, "/chat/completions", "/api/chat"),
        content=("messages", "tools"),
    ): readers.read_chat,
    _COMPLETIONS: readers.read_completion,
    replace(
        _COMPLETIONS,
        name="/completion",
        patterns=("/completion", "/completions"),
        answer=("content",),
        usage_key="tokens_evaluated",
        sample=None,
    ): readers.read_native,
    replace(
        common.RESPONSES, patterns=(common.RESPONSES.name, "/responses")
    ): readers.read_responses,
    common.MESSAGES: readers.read_messages,
}
_EMBEDDINGS = replace(
    common.EMBEDDINGS,
    patterns=(common.EMBEDDINGS.name, "/embeddings", "/embedding"),
    content=("input", "content"),
    answer=("data", "embedding"),
)
_RERANK = Api(
    "/rerank",
    envelopes.openai,
    patterns=("/rerank", "/reranking"),
    content=("query", "documents", "texts"),
    answer=("results", "score"),
)
_HELPERS = (
    *common.HELPERS,
    *map(common.helper, ("/apply-template", "/input_tokens", "/api/show")),
    common.helper("/props", manages=True),
    common.helper("/lora-adapters", manages=True),
    common.helper("/models/load", manages=True),
    common.helper("/models/unload", manages=True),
    common.helper("/slots/{id}", "/slots/*", manages=True),
)


async def _signature(look: Look) -> object:
    if not await look.owned_by("llamacpp"):
        return None
    props = await _read_props(look)
    return _length_in(props), [
        props.get(key) for key in ("model_path", "chat_template", "build_info")
    ]


async def _table(look: Look, identity: Identity) -> Server:
    if (health := await look.get("/health")).status >= 500:
        raise not_ready(f"llama.cpp's {look.origin}/health answered {health.status}")
    calls = CountingCalls(look.site.client, look.origin)
    length, (card, *_) = _length_in(await _read_props(look)), await look.model_cards()
    trained = (card.get("meta") or {}).get("n_ctx_train") if length else None
    counting = Counting(calls, identity, trained or UNLIMITED)

    def as_this_build_reads(read: Read[Call], body: JsonObject) -> Job[Call]:
        job = read(body)
        if not (job.output and _NEWER_LIMIT in job.output.fields and look.site.may_run):
            return job
        ask = partial(_ask_which_limit_wins, calls, str(body.get("model")))
        if identity.kept.know("limit", ask) == _NEWER_LIMIT:
            return job
        return replace(job, output=readers.output_on_an_old_build(body, job.output))

    def generating(api: Api, read: Read[Call]) -> Endpoint[Call]:
        cuts, reader = Cuts.UNASKED | Cuts.BY_SLIDING, partial(as_this_build_reads, read)
        return Endpoint(api, identity, parse_json, reader, counting.count, counting.show, cuts)

    return KIND.server(
        identity,
        dict.fromkeys(await look.model_lengths(), length),
        *(generating(api, read) for api, read in _GENERATING.items()),
        Endpoint(
            _EMBEDDINGS,
            identity,
            parse_json,
            readers.read_embeddings,
            counting.count_embeddings,
            None,
            Cuts.UNASKED,
        ),
        Endpoint(
            _RERANK,
            identity,
            parse_json,
            readers.read_rerank,
            counting.count_pairs,
            None,
            Cuts.UNASKED,
        ),
        *_HELPERS,
        model_len=length,
        # A router has no length of its own, and loads a model to answer for it.
        diagnoses=(await identity.facts.learn("tested", partial(_test, counting)))
        if length
        else (),
    )


async def _read_props(look: Look) -> JsonObject:
    props = await look.get("/props")
    if props.status in (401, 403):
        raise not_ready(f"llama.cpp's {look.origin}/props wants a key; pass --upstream-api-key")
    return props.body


def _length_in(props: JsonObject) -> int | None:
    length = (props.get(SETTINGS) or {}).get("n_ctx")
    return length if isinstance(length, int) and length > 0 else None


async def _test(counting: Counting) -> tuple[Diagnosis, ...]:
    job = Job([Call("/tokenize", {"content": text}) for text in ("a", TEXTS[0])], "")
    short, longer = (await counting.count(job, Caller()).finish()).count.prompts
    if not 0 < short < longer:
        raise not_ready(
            f"llama.cpp's {counting.calls.origin}/tokenize does not count what it is sent"
        )
    return (Diagnosis("ok", "tokenizer", "counts come from /tokenize"),)


async def _ask_which_limit_wins(calls: CountingCalls, model: str, caller: Caller) -> str:
    """Older builds ignore `max_completion_tokens`, and no build says which it is."""
    request = {"model": model, "prompt": "a", _NEWER_LIMIT: 1, "max_tokens": 2, "ignore_eos": True}
    answer = await calls.ask("/completion", encode(request), caller)
    return _NEWER_LIMIT if answer.get("tokens_predicted") == 1 else "max_tokens"


KIND = Kind(
    "llama.cpp",
    "llama.cpp",
    apis=(*_GENERATING, _EMBEDDINGS, _RERANK, *(helper.api for helper in _HELPERS)),
    closed=("/infill", "/audio/transcriptions", "/audio/speech"),
    signature=_signature,
    table=_table,
)
