"""No server at all: `check --offline` counts every API with the tokenizer alone."""

import json
from dataclasses import dataclass, replace
from typing import Any

from admission.backends.base import Backend, Site, Tally
from admission.backends.llamacpp import apis as llamacpp
from admission.backends.ollama import native
from admission.backends.shim.backend import Front, ShimBackend
from admission.backends.shim.health import ShimHealth
from admission.backends.shim.loader import ShimFile
from admission.backends.shim.rendering import Shim
from admission.backends.tokenizing import Tokenizing
from admission.backends.vllm.backend import Vllm
from admission.backends.vllm.formulas import Formula, Method, ScoreTally
from admission.counting.counter import PromptCounter
from admission.counting.prompts import Caller
from admission.dialects import chat, completions, pooling, responses
from admission.dialects.reading import in_the_form_of
from admission.dialects.scoring import Scoring
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.limits import UNLIMITED, Window


def _read_ollama_chat(body: JsonObject) -> Job[Any]:
    with in_the_form_of("Ollama chat", "messages"):
        for call in (call for turn in body["messages"] for call in turn.get("tool_calls") or ()):
            call["function"]["arguments"] = json.dumps(call["function"].get("arguments"))
    return chat.read(body)


def _read_ollama_generate(body: JsonObject) -> Job[Any]:
    if body.get("raw"):
        return completions.read(body)
    turns = [("system", body.get("system")), ("user", body.get("prompt") or " ")]
    return chat.read(
        {"messages": [{"role": role, "content": said} for role, said in turns if said]}
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Offline(Tokenizing):
    kind = "offline"
    apis = (
        *Vllm.apis,
        replace(native.CHAT_API, read=_read_ollama_chat),
        replace(native.GENERATE_API, read=_read_ollama_generate),
        replace(native.EMBED_API, read=pooling.read),
        replace(
            native.OLD_EMBED_API, read=lambda body: pooling.read({"input": body.get("prompt")})
        ),
        replace(llamacpp.CHAT_API, read=chat.read),
        replace(llamacpp.NATIVE_API, read=completions.read),
        replace(llamacpp.RESPONSES_API, read=responses.read),
        replace(llamacpp.EMBEDDINGS_API, read=pooling.read),
    )

    def read(self, api: Api, body: JsonObject) -> Job[Any]:
        if api is responses.API:
            return replace(responses.read(body, responses.Support(tool_search=True)), exact=False)
        return replace(super().read(api, body), exact=False)

    def tally(self, api: Api, job: Job[Any], caller: Caller, size: int) -> Tally:
        if isinstance(job.prompts[0], Scoring) and self.counter.local:
            # Only a server can show how it scores. A pair is the longer prompt of the usual two.
            formula = Formula(Method.PAIRED, self.counter.local.pair_tokens)
            return ScoreTally(self, formula, job.prompts[0], caller, size)
        return super().tally(api, job, caller, size)

    def window(self, model: Any) -> Window:
        return Window(self.model_len)


def without_a_server(site: Site, stand_in: Backend) -> Backend:
    length = site.settings.max_model_len or UNLIMITED
    counter = PromptCounter(None, site.tokenizer)
    engine = _Offline(site=site, origin=site.engine, model_len=length, counter=counter)
    if not (isinstance(stand_in, Front) and stand_in.file):
        return engine
    health = _as_configured(stand_in.file, site.settings.max_model_len)
    shim = Shim(stand_in.file, health, site.settings.shim_context_slack)
    return ShimBackend.before(engine, stand_in.file, shim)


def _as_configured(file: ShimFile, model_len: int | None) -> ShimHealth:
    """What the shim would report, if it ran with its config and none of its variables."""
    contract, images = file.contract, file.config.get("image")
    return ShimHealth.read(
        {
            "model": contract.model,
            "max_state_tokens": contract.max_state_tokens,
            "vllm_max_model_len": model_len,
            "selector": getattr(contract, "selector", None),
            "state_cap": getattr(contract, "state_cap", None),
            "images": {"max_images": 4, **images}
            if images and file.has("extract_images")
            else None,
        }
    )
