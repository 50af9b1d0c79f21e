"""KServe's Hugging Face server, which has no /tokenize and reports no length."""

import asyncio
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self
from urllib.parse import quote

from admission.backends.base import Probe, Tally
from admission.backends.generic import Generic, Unconfirmed
from admission.backends.tokenizing import PromptTally
from admission.counting.counter import PromptCounter
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Caller, Text
from admission.dialects import chat
from admission.errors import not_ready
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.limits import Count, Window

_CAPITALS = Text("London Paris Warsaw Nairobi Jakarta Bogotá", add_special_tokens=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Kserve(Unconfirmed):
    kind = "kserve"
    title = "KServe"
    why_no_tokenize = "is KServe, which has no /tokenize"
    apis = Generic.apis
    closed = (":predict", ":explain", "/infer")
    prefixes = ("/openai", "")

    # Counts in the other case too, where no bill has shown whether the server lower-cases.
    rival: "Kserve | None" = None

    @staticmethod
    async def read_models(probe: Probe, origin: str) -> dict[str, int | None] | None:
        """None unless the server is KServe. Raises unless it and all its models are ready."""
        if (await probe.get(origin, "/health")).status != 404:
            return None
        server = await probe.get(origin, "/v2/health/ready")
        if server.status == 404:
            return None
        if server.status != 200:
            raise not_ready(f"KServe's {origin}/v2/health/ready answered {server.status}")
        # That route is 200 while a model still loads, so each model is asked too.
        listed = (await probe.get(origin, "/v1/models")).body.get("models")
        if not isinstance(listed, list):
            return None
        for name in map(str, listed):
            if (await probe.get(origin, f"/v2/models/{quote(name, safe='')}/ready")).status >= 500:
                raise not_ready(f"KServe's model {name!r} is not ready")
        return dict.fromkeys(map(str, listed))

    async def tested(self, tokenizer: LocalTokenizer) -> Self:
        return await self._in_its_case(tokenizer) if tokenizer.keeps_case else self

    def read(self, api: Api, body: JsonObject) -> Job[Any]:
        job = super().read(api, body)
        if api is chat.API and job.output and job.output.param == "max_completion_tokens":
            job.output.misplaced = body.get("max_tokens") != job.output.tokens
        return job

    def tally(self, api: Api, job: Job[Any], caller: Caller, size: int) -> Tally:
        ours = PromptTally(self, job.prompts, caller, size)
        return _Longer(ours, self.rival.tally(api, job, caller, size)) if self.rival else ours

    async def _in_its_case(self, cased: LocalTokenizer) -> Self:
        """KServe turns a tokenizer's lower-casing on, unless it runs with --disable_lower_case."""
        lowering = await asyncio.to_thread(_lower_casing, cased.name)
        as_cased, as_lowered = cased.length(_CAPITALS), lowering.length(_CAPITALS)
        if as_cased == as_lowered:
            return self
        lowered, billed = replace(self, counter=PromptCounter(None, lowering)), None
        for prefix in self.prefixes if self.site.may_run else ():
            path = f"{prefix}/v1/embeddings"
            billed = billed or await self.bill_for(path, {"input": _CAPITALS.text})
        if billed in (as_cased, as_lowered):
            return self if billed == as_cased else lowered
        return replace(self, rival=lowered)


class _Longer(Tally):
    def __init__(self, *tallies: Tally) -> None:
        self._tallies = tallies
        self.weight = sum(tally.weight for tally in tallies)

    async def finish(self) -> tuple[Count, Window]:
        found = [await tally.finish() for tally in self._tallies]
        return max(found, key=lambda measured: measured[0].longest)


@cache
def _lower_casing(name: str) -> LocalTokenizer:
    return LocalTokenizer(name, do_lower_case=True)
