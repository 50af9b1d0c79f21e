"""Ollama: how it is recognised, its routes, and the releases that can be guarded."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from admission.backends.base import OTHER, Ailing, Backend, Probe, Tally
from admission.backends.ollama import anthropic, native, openai
from admission.backends.ollama.lengths import Lengths
from admission.backends.ollama.preflight import Preflight
from admission.counting.calls import CountingCalls
from admission.counting.prompts import Caller
from admission.dialects import envelopes
from admission.errors import not_ready, uncountable
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.limits import UNLIMITED

# Before this, `truncate: false` is ignored, and a preflight gives the count after the cut.
OLDEST = (0, 12, 6)
# Before this, /v1/responses and /v1/messages make another chat than the one that is counted.
_SAME_TRANSLATIONS_FROM = (0, 23, 4)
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
            lengths=Lengths(calls, probe.site),
        )
        if reason := _why_unguardable(version):
            raise Ailing(found, reason, spared=(*_MANAGEMENT_APIS, _BLOBS_API))
        return found

    async def recheck(self, probe: Probe) -> Self | None:
        if _why_unguardable(self.version):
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
        true_size = job.needs_true_size or caller.reach == UNLIMITED
        confirm = partial(self._confirm_release, caller)
        return Preflight(
            self.calls, self.lengths, job.prompts, caller, confirm, true_size=true_size
        )

    async def _confirm_release(self, caller: Caller) -> None:
        """A restart takes less time than lies between two probes, and an older release cuts."""
        if _version_in(await self.calls.ask("/api/version", None, caller)) != self.version:
            raise not_ready("Ollama's release has changed, and is being checked")


def _why_unguardable(version: tuple[int, ...]) -> str | None:
    if version < OLDEST:
        return (
            f"Ollama {_dotted(version)} ignores `truncate`, so what it cuts cannot be seen; "
            f"upgrade it to {_dotted(OLDEST)} or later"
        )
    if version == (0, 30, 0):
        return "Ollama 0.30.0 leaves cached tokens out of its counts; use any other release"
    return None


async def _read_version(probe: Probe, origin: str) -> tuple[int, ...] | None:
    return _version_in((await probe.get(origin, "/api/version")).body)


def _version_in(reply: JsonObject) -> tuple[int, ...] | None:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", str(reply.get("version")))
    return found and tuple(map(int, found.groups()))


async def _read_models(probe: Probe, origin: str) -> dict[str, int | None]:
    return dict.fromkeys(await probe.model_names(origin))


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
