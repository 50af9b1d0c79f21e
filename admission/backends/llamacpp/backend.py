"""llama.cpp's server, counted by its own template and tokenizer, against the length of one slot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self
from urllib.parse import quote

from admission.backends.base import Backend, Finding, Lesson, Probe, Tally
from admission.backends.llamacpp import apis
from admission.backends.llamacpp.apis import Call
from admission.backends.templates import template_findings
from admission.backends.tokenizing import HELPERS
from admission.counting.calls import CountingCalls, map_bounded
from admission.counting.probes import TEXTS
from admission.counting.prompts import Caller
from admission.counting.remote import are_ids
from admission.dialects import envelopes
from admission.errors import invalid, not_ready
from admission.jsonbody import JsonObject, encode
from admission.model import Api, Job
from admission.policy.limits import Count, Window

_SETTINGS = "default_generation_settings"
_NEWER_LIMIT = "max_completion_tokens"
_OTHER_HELPERS = ("/apply-template", "/props", "/lora-adapters", "/models/load", "/models/unload")
_SLOT_API = Api(name="/slots/{id}", envelope=envelopes.openai, runs_prompts=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class LlamaCpp(Backend):
    kind = "llama.cpp"
    title = "llama.cpp"
    apis = (
        apis.CHAT_API,
        apis.COMPLETIONS_API,
        apis.NATIVE_API,
        apis.RESPONSES_API,
        apis.MESSAGES_API,
        apis.EMBEDDINGS_API,
        *HELPERS,
        *(
            Api(name=path, envelope=envelopes.openai, runs_prompts=False)
            for path in (*_OTHER_HELPERS, "/input_tokens", "/api/show")
        ),
    )
    closed = ("/infill", "/reranking", "/audio/transcriptions", "/audio/speech")
    forwards_others = False
    cuts_unasked = True

    origin: str
    calls: CountingCalls
    # Whether this build reads a field. It is asked when a request first has that field.
    reads: dict[str, bool] = field(default_factory=dict)

    @classmethod
    async def find(cls, probe: Probe, origin: str) -> Self | None:
        if not await probe.owned_by(origin, "llamacpp"):
            return None
        length, calls = await _read_length(probe, origin), CountingCalls(probe.site.client, origin)
        names = await probe.model_names(origin)
        # A router has no length of its own, and loads a model to answer for it.
        findings = await _test_counts(calls) if length else ()
        return cls(
            site=probe.site,
            origin=origin,
            models=dict.fromkeys(names, length),
            model_len=length,
            findings=findings,
            calls=calls,
        )

    async def recheck(self, probe: Probe) -> Self | None:
        length = await _read_length(probe, self.origin)
        if not await probe.owned_by(self.origin, "llamacpp") or length != self.model_len:
            return None
        names = await probe.model_names(self.origin)
        return self.with_models(dict.fromkeys(names, length))

    def match(self, raw_path: str, path: str) -> Api:
        is_slot = raw_path.startswith("/slots/") and raw_path.removeprefix("/slots/").isdigit()
        return _SLOT_API if is_slot else super().match(raw_path, path)

    def read(self, api: Api, body: JsonObject) -> Job[Any]:
        job = super().read(api, body)
        if not (job.output and _NEWER_LIMIT in job.output.fields and self.site.may_run):
            return job
        if _NEWER_LIMIT not in self.reads:
            raise Lesson(partial(self._learn_newer_limit, str(body.get("model"))))
        if self.reads[_NEWER_LIMIT]:
            return job
        del body[_NEWER_LIMIT]
        return super().read(api, body)

    def tally(self, api: Api, job: Job[Any], caller: Caller, size: int) -> Tally:
        return _CallsTally(self.calls, job.prompts, caller)

    async def _learn_newer_limit(self, model: str, caller: Caller) -> None:
        """Older builds ignore `max_completion_tokens`, and no build says which it is."""
        request = {
            "model": model,
            "prompt": "a",
            _NEWER_LIMIT: 1,
            "max_tokens": 2,
            "ignore_eos": True,
        }
        answer = await self.calls.send("/completion", encode(request), caller)
        if answer.status != 200:
            raise self.calls.blame("/completion", answer, caller)
        self.reads[_NEWER_LIMIT] = answer.body.get("tokens_predicted") == 1


class _CallsTally(Tally):
    def __init__(self, calls: CountingCalls, prompts: Sequence[Call], caller: Caller) -> None:
        self._calls = calls
        self._caller = caller
        self._queries = [(prompt.path, encode(prompt.request)) for prompt in prompts]
        # A rendered prompt comes back, and is sent again.
        self.weight = sum(
            len(one) * (1 if path == "/tokenize" else 6) for path, one in self._queries
        )

    async def finish(self) -> tuple[Count, Window]:
        lengths = tuple(await map_bounded(self._length, self._queries))
        # Asked each time: a router has one for each model, and a restart takes under a second.
        model = self._caller.model
        path = f"/props?model={quote(model, safe='', errors='replace')}" if model else "/props"
        settings = (await self._calls.ask(path, None, self._caller)).get(_SETTINGS) or {}
        if not isinstance(length := settings.get("n_ctx"), int) or length < 1:
            raise self._calls.failed("/props", "answered with no n_ctx")
        default = (settings.get("params") or {}).get("n_predict")
        default = default if isinstance(default, int) and default > 0 else None
        return Count(lengths, sum(lengths)), Window(length, slides=True, default_output=default)

    async def _length(self, query: tuple[str, bytes]) -> int:
        path, payload = query
        reply = await self._ask(path, payload)
        if path == "/apply-template" and isinstance(reply.get("prompt"), str):
            # The default would miss the start token of a model that adds one.
            rendered = {"content": reply.pop("prompt"), "add_special": True}
            named = {"model": self._caller.model} if self._caller.model else {}
            reply = await self._ask("/tokenize", encode(named | rendered))
        length = len(ids) if are_ids(ids := reply.get("tokens")) else reply.get("input_tokens")
        if not isinstance(length, int):
            raise self._calls.failed(path, "answered with no count")
        return length

    async def _ask(self, path: str, payload: bytes) -> JsonObject:
        answer = await self._calls.send(path, payload, self._caller)
        if answer.status == 500 and answer.complaint:
            # These routes run no model. This is how they answer a body that they cannot read.
            raise invalid(f"The server rejects this request: {answer.complaint[:500]}")
        if answer.status != 200:
            raise self._calls.blame(path, answer, self._caller)
        return answer.body


async def _read_length(probe: Probe, origin: str) -> int | None:
    if (health := await probe.get(origin, "/health")).status >= 500:
        raise not_ready(f"llama.cpp's {origin}/health answered {health.status}")
    props = await probe.get(origin, "/props")
    if props.status in (401, 403):
        raise not_ready(f"llama.cpp's {origin}/props wants a key; pass --upstream-api-key")
    length = (props.body.get(_SETTINGS) or {}).get("n_ctx")
    return length if isinstance(length, int) and length > 0 else None


async def _test_counts(calls: CountingCalls) -> tuple[Finding, ...]:
    async def count(path: Any, request: JsonObject) -> int:
        return (await _CallsTally(calls, [Call(path, request)], Caller()).finish())[0].total

    short, longer = [await count("/tokenize", {"content": text}) for text in ("a", TEXTS[0])]
    if not 0 < short < longer:
        raise not_ready(f"llama.cpp's {calls.origin}/tokenize does not count what it is sent")
    return await template_findings(partial(count, "/apply-template"))
