"""Ollama, counted by a preflight: the request itself, with cutting off and one token of output.

The model keeps the prompt that the preflight read, so the real request does not read it again.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from admission import workers
from admission.backends.base import OTHER, Ailing, Backend, Probe, Tally
from admission.backends.ollama import anthropic, native, openai
from admission.backends.ollama.lengths import Lengths
from admission.backends.ollama.native import Native
from admission.counting.calls import CountingCalls, map_bounded
from admission.counting.prompts import Caller
from admission.dialects import envelopes
from admission.errors import Code, Refusal, uncountable
from admission.jsonbody import JsonObject, encode
from admission.model import Api, Job
from admission.policy.limits import UNLIMITED, Count, Window

# Before this, `truncate: false` is ignored, and a preflight gives the count after the cut.
OLDEST = (0, 12, 6)
# Before this, /v1/responses and /v1/messages make another chat than the one that is counted.
_SAME_TRANSLATIONS_FROM = (0, 23, 4)
_TOO_LONG = re.compile(r"exceeds? (?:the |maximum |available )*context|exceed_context_size")
_TRUE_SIZE = re.compile(r'n_prompt_tokens\\?":\s*(\d+)')
_MANAGEMENT = ("pull", "push", "show", "create", "copy", "delete", "me", "signout")
_MANAGEMENT_APIS = tuple(
    Api(name=f"/api/{name}", envelope=envelopes.plain, runs_prompts=False)
    for name in (*_MANAGEMENT, "experimental/web_search", "experimental/web_fetch")
)
_BLOBS_API = Api(name="/api/blobs", envelope=envelopes.plain, runs_prompts=False, uploads=True)
# Ollama has no such route. Its 404 tells a client to do without.
_COUNT_API = Api(name="/v1/messages/count_tokens", envelope=envelopes.anthropic, runs_prompts=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Ollama(Backend):
    kind = "ollama"
    title = "Ollama"
    apis = (
        native.CHAT_API,
        native.GENERATE_API,
        native.EMBED_API,
        native.OLD_EMBED_API,
        openai.CHAT_API,
        openai.COMPLETIONS_API,
        openai.EMBEDDINGS_API,
        openai.RESPONSES_API,
        anthropic.API,
        _COUNT_API,
        *_MANAGEMENT_APIS,
    )
    closed = ("/v1/images/generations", "/v1/images/edits", "/v1/audio/transcriptions")
    forwards_others = False
    cuts_unasked = True
    judges_host = True

    origin: str
    version: tuple[int, ...]
    calls: CountingCalls
    lengths: Lengths

    @classmethod
    async def find(cls, probe: Probe, origin: str) -> Self | None:
        if (await probe.get(origin, "/health")).status != 404:
            return None
        if not (version := await _read_version(probe, origin)):
            return None
        calls = CountingCalls(probe.site.client, origin)
        found = cls(
            site=probe.site,
            origin=origin,
            models=await _read_models(probe, origin),
            version=version,
            calls=calls,
            lengths=Lengths(calls),
        )
        if version < OLDEST:
            reason = (
                f"Ollama {_dotted(version)} ignores `truncate`, so what it cuts cannot be seen; "
                f"upgrade it to {_dotted(OLDEST)} or later"
            )
            raise Ailing(found, reason, spared=(*_MANAGEMENT_APIS, _BLOBS_API))
        return found

    async def recheck(self, probe: Probe) -> Self | None:
        if self.version < OLDEST:
            return await self.find(probe, self.origin)
        if await _read_version(probe, self.origin) != self.version:
            return None
        return self.with_models(await _read_models(probe, self.origin))

    def match(self, raw_path: str, path: str) -> Api:
        found = super().match(raw_path, path)
        return _BLOBS_API if found is OTHER and raw_path.startswith("/api/blobs/sha256") else found

    def read(self, api: Api, body: JsonObject) -> Job[Any]:
        if api in (openai.RESPONSES_API, anthropic.API) and self.version < _SAME_TRANSLATIONS_FROM:
            why = f"that route is counted from Ollama {_dotted(_SAME_TRANSLATIONS_FROM)}"
            raise uncountable(api.name, why)
        if api is openai.RESPONSES_API:
            return openai.read_responses(body, self.version)
        return super().read(api, body)

    def tally(self, api: Api, job: Job[Any], caller: Caller, size: int) -> Tally:
        return _Preflight(self, job.prompts, caller)


class _Preflight(Tally):
    def __init__(self, ollama: Ollama, prompts: Sequence[Native], caller: Caller) -> None:
        self._ollama = ollama
        self._caller = caller
        self._path = prompts[0].path
        requests = [_as_preflight(prompt) for prompt in prompts]
        self._payloads = [encode(request) for request in requests]
        # The same with no input, which only loads the model.
        kept = ("model", "options", "keep_alive", "shift", "stream")
        self._load = encode({key: requests[0][key] for key in kept if key in requests[0]})
        self.weight = sum(map(len, self._payloads)) + len(self._load)

    async def finish(self) -> tuple[Count, Window]:
        ollama, caller = self._ollama, self._caller
        entry = await ollama.lengths.find_model(caller)
        counted = await map_bounded(self._count, self._payloads)
        fallback = ollama.site.settings.max_model_len
        load = json.loads(self._load)
        window = await ollama.lengths.window(entry, load, self._path, caller, fallback)
        if None not in counted:
            lengths = tuple(length or 0 for length in counted)
            return Count(lengths, sum(lengths)), window
        index = counted.index(None)
        size = await self._size_of(self._payloads[index]) if caller.reach == UNLIMITED else 0
        bound = Count.lower_bound(max(size, window.model_len + 1), index)
        return replace(bound, at_least=size <= window.model_len), window

    async def _count(self, payload: bytes) -> int | None:
        """None if the prompt is longer than the context."""
        calls = self._ollama.calls
        answer = await calls.send(self._path, payload, self._caller)
        if answer.status in (400, 500) and _TOO_LONG.search(answer.complaint):
            found = _TRUE_SIZE.search(answer.complaint)
            return int(found[1]) if found else None
        if answer.status == 501:  # the model does not embed
            raise Refusal(Code.INVALID_REQUEST, answer.complaint, param="model")
        if answer.status != 200:
            raise calls.blame(self._path, answer, self._caller)
        # Go leaves out a count of 0, which only an empty text to embed can have.
        length = answer.body.get("prompt_eval_count", 0 if self._path == "/api/embed" else None)
        if not isinstance(length, int):
            raise calls.failed(self._path, "answered with no count")
        return length

    async def _size_of(self, payload: bytes) -> int:
        """The size of a prompt that does not fit, to within a token. It costs a whole window.

        The `context` that /api/generate returns lists the prompt uncut, and then the output.
        """
        calls, request = (
            self._ollama.calls,
            await workers.run(len(payload), lambda: json.loads(payload)),
        )
        if self._path == "/api/embed" or request.get("raw"):
            return 0
        rendering = encode({**request, "_debug_render_only": True})
        shown = (await calls.ask(self._path, rendering, self._caller)).get("_debug_info") or {}
        text = {"prompt": shown.get("rendered_template"), "template": "{{ .Prompt }}"}
        answer = await calls.send(
            "/api/generate", encode(json.loads(self._load) | text), self._caller
        )
        return len(answer.body.get("context") or ()) - 1


def _as_preflight(prompt: Native) -> JsonObject:
    """It keeps the client's options, since any that differed could make the model reload."""
    request = {**prompt.request, "truncate": False}
    if prompt.path != "/api/embed":
        options = {**(request.get("options") or {}), "num_predict": 1}
        request |= {"stream": False, "options": options}
    if _unloads(request.get("keep_alive")):
        del request["keep_alive"]
    return request


def _unloads(keep_alive: Any) -> bool:
    """Whether it is so short that the model could be gone before the real request comes."""
    if isinstance(keep_alive, str):
        return not re.match(r"-.*[1-9]", keep_alive) and not re.search(
            r"[1-9]\d*(?:\.\d*)?(?:s|h|m(?!s))", keep_alive
        )
    return isinstance(keep_alive, int | float) and 0 <= keep_alive < 1


async def _read_version(probe: Probe, origin: str) -> tuple[int, ...] | None:
    version = (await probe.get(origin, "/api/version")).body.get("version")
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", str(version))
    return found and tuple(map(int, found.groups()))


async def _read_models(probe: Probe, origin: str) -> dict[str, int | None]:
    return dict.fromkeys(str(card.get("id")) for card in await probe.model_cards(origin))


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
