"""No server at all: `check --offline` counts every API with the tokenizer alone."""

import json
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from admission.apis.reading import in_the_form_of
from admission.backends.generic.table import READERS
from admission.backends.kinds import COUNTED_APIS
from admission.backends.probe import Site
from admission.backends.shim import table as shim
from admission.backends.shim.health import ShimHealth
from admission.backends.shim.loader import ShimFile, load_shim
from admission.backends.shim.rendering import Shim
from admission.backends.vllm.endpoints import Maker, invoking
from admission.backends.vllm.formulas import Formula, Method, score_tally
from admission.core.count import LOOSE
from admission.core.job import Caller, Job, Read
from admission.core.jsonbody import JsonObject
from admission.core.limits import UNLIMITED
from admission.core.server import Cuts, Endpoint, Identity, PendingCount, Server, rows
from admission.counting.localcounter import LocalCounter
from admission.counting.prompts import Prompt
from admission.counting.readers import chat, cohere, messages, pooling, responses, scoring
from admission.counting.readers.scoring import Scoring
from admission.counting.tokenizing import Tokenizing, windows

Form = TypeVar("Form")


def _read_ollama_chat(body: JsonObject) -> Job[Prompt]:
    with in_the_form_of("Ollama chat", "messages"):
        for call in (call for turn in body["messages"] for call in turn.get("tool_calls") or ()):
            call["function"]["arguments"] = json.dumps(call["function"].get("arguments"))
    return chat.read(body)


def _read_ollama_generate(body: JsonObject) -> Job[Prompt]:
    if body.get("raw"):
        return chat.read_completion(body)
    turns = [("system", body.get("system")), ("user", body.get("prompt") or " ")]
    return chat.read(
        {"messages": [{"role": role, "content": said} for role, said in turns if said]}
    )


# By the name of the API, whichever kind of server has it.
_READERS: dict[str, Read[Prompt]] = {api.name: read for api, read in READERS.items()} | {
    "/v1/responses": partial(responses.read, support=responses.Support(tool_search=True)),
    "/v1/messages": messages.read,
    "/v2/embed": cohere.read,
    "/api/chat": _read_ollama_chat,
    "/api/generate": _read_ollama_generate,
    "/api/embed": pooling.read,
    "/api/embeddings": lambda body: pooling.read({"input": body.get("prompt")}),
    "/completion": chat.read_completion,
}
# The others are only estimated, by a reading that leaves some fields out.
_AS_VLLM = {api.name for api in READERS}


def without_a_server(site: Site) -> Server:
    def roughly(read: Read[Form]) -> Read[Form]:
        return lambda body: replace(read(body), slack=LOOSE)

    def count_pairs(job: Job[Scoring], caller: Caller) -> PendingCount:
        # Only a server can show how it scores. A pair is the longer prompt of the usual two.
        assert site.tokenizer
        formula = Formula(Method.PAIRED, site.tokenizer.pair_tokens)
        return score_tally(engine, formula, job.prompts[0], caller)

    assert site.tokenizer
    settings, identity = site.settings, Identity("offline", site.engine, None)
    length, make = settings.max_model_len or UNLIMITED, Maker(site, identity, Cuts.NEVER)
    engine = Tokenizing(LocalCounter(site.tokenizer), windows({}, length))
    readable = [api for api in reversed(COUNTED_APIS) if api.name in _READERS]
    listed: list[Endpoint[Any]] = [
        *(
            make(
                api,
                roughly(_READERS[api.name]),
                engine.count,
                engine.show if api.name in _AS_VLLM else None,
            )
            for api in readable
        ),
        make(scoring.RERANK_API, roughly(scoring.read_rerank), count_pairs, None),
        make(scoring.SCORE_API, roughly(scoring.read_score), count_pairs, None),
    ]
    routes = rows(*listed, invoking(make, listed, lambda: True))
    server = Server(
        "offline", "the server", identity, site.engine, {}, routes, length, counter=engine.counter
    )
    if not settings.shim:
        return server
    file = load_shim(settings.shim, settings.shim_config)
    health = _as_configured(file, settings.max_model_len)
    return shim.before(site, server, Shim(file, health, settings.shim_context_slack), identity)


def _as_configured(file: ShimFile, model_len: int | None) -> ShimHealth:
    """What the shim would report, if it ran with its config and none of its variables."""
    contract, images = file.contract, file.config.get("image")
    images = {"max_images": 4, **images} if images and file.has("extract_images") else None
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
