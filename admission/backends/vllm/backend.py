"""vLLM, known by a /tokenize that counts as vLLM's does."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from admission.backends.base import Probe, Tally, required_length
from admission.backends.generic import Generic
from admission.backends.templates import template_findings
from admission.backends.tokenizing import PromptTally, Tokenizing, read_lengths
from admission.backends.vllm import invocations
from admission.backends.vllm.releases import Release
from admission.backends.vllm.retrieval import Retrieval
from admission.counting.counter import PromptCounter
from admission.counting.probes import TEXTS
from admission.counting.prompts import Caller, Chat, Text
from admission.counting.remote import RemoteTokenizer, TooLongToCount
from admission.dialects import cohere, responses, scoring
from admission.errors import Code, Refusal, not_ready
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.limits import Window

# Each base model's name, weights, length and owner. Any change means that all is tested again.
Identity = tuple[tuple[Any, ...], ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Vllm(Tokenizing):
    kind = "vllm"
    title = "vLLM"
    apis = (*Generic.apis, scoring.RERANK_API, scoring.SCORE_API, cohere.API, invocations.API)
    closed = (
        "/generative_scoring",
        "/v2/chat",
        "/inference/v1/generate",
        "/v1/audio/transcriptions",
        "/v1/audio/translations",
        "/v1/realtime",
    )

    origin: str
    remote: RemoteTokenizer
    release: Release
    identity: Identity
    retrieval: Retrieval
    # The length that /tokenize gave when the server was found.
    first_reported: int | None
    # The models whose weights are not those that the local tokenizer was tested against.
    untested: frozenset[str] = field(default_factory=frozenset)

    @classmethod
    async def find(cls, probe: Probe, origin: str) -> Self | None:
        site = probe.site
        if (await probe.get(origin, "/health")).status != 200:
            return None
        cards = await probe.model_cards(origin)
        remote = RemoteTokenizer(site.client, origin)
        if not await _counts_as_vllm(remote):
            return None
        await remote.learn_fields()
        models, counter = read_lengths(cards), PromptCounter(remote, site.tokenizer)
        await counter.compare_with_server(next(iter(models), None))
        release = Release.read((await probe.get(origin, "/version")).body.get("version"))
        reported = remote.model_lens.get("")
        shortest = min(filter(None, (*models.values(), reported)), default=None)
        return cls(
            site=site,
            origin=origin,
            models=models,
            model_len=required_length(site, origin, shortest),
            findings=(*release.findings(), *await template_findings(partial(_count_chat, remote))),
            counter=counter,
            remote=remote,
            release=release,
            identity=_identity(cards),
            retrieval=Retrieval(remote.calls, counter),
            first_reported=reported,
            untested=_other_weights(cards),
        )

    async def recheck(self, probe: Probe) -> Self | None:
        health = await probe.get(self.origin, "/health")
        if health.status >= 500:
            raise not_ready(f"vLLM's {self.origin}/health answered {health.status}")
        listing = await probe.get(self.origin, "/v1/models")
        cards = await probe.model_cards(self.origin)
        if health.status != 200 or ("shim" in health.body and not self.site.settings.shim):
            return None
        if listing.status < 500 and _identity(cards) != self.identity:
            return None
        if probe.in_doubt and not await self.remote.check():
            return None
        # LoRA adapters come and go, and change neither the tokenizer nor the length.
        return self.with_models(read_lengths(cards)) if cards else self

    async def nudge(self) -> None:
        await self.remote.check()

    def read(self, api: Api, body: JsonObject) -> Job[Any]:
        if api is responses.API:
            weights = " ".join(str(card[1]) for card in self.identity)
            job: Job[Any] = responses.read(body, self.release.responses_support(weights))
        elif api is invocations.API:
            job = self.retrieval.read_invocation(body)
        else:
            job = self.retrieval.read(api, body)
        if self.release.is_old and self.release.miscounts(api, job.prompts[0]):
            job.exact = False
        return job

    def tally(self, api: Api, job: Job[Any], caller: Caller, size: int) -> Tally:
        if self.untested and str(caller.model) in self.untested:
            caller.may_count_locally = False
        if job.output is None:
            return self.retrieval.tally(self, api, job, caller, size)
        return PromptTally(self, job.prompts, caller, size)

    def holds_reply(self, api: Api, job: Job[Any]) -> bool:
        return job.truncation is not None or self.retrieval.may_cut(job)

    def window(self, model: Any) -> Window:
        length = self.length_of(model)
        latest = self.remote.model_lens.get(str(model or ""), length)
        if latest != self.first_reported:
            length = min(length, latest)
        return Window(length, cuts_for_output=self.release.cuts_for_output)


async def _counts_as_vllm(remote: RemoteTokenizer) -> bool:
    """A 200 is no proof: other servers answer the same body with no tokens, or with any."""
    try:
        short = await remote.check()
        longer = await remote.ids(Text(f"ready {TEXTS[0]}", add_special_tokens=False), Caller())
    except TooLongToCount:
        return True
    except Refusal as refusal:
        if refusal.code is Code.NOT_READY or refusal.blames_client:
            return False
        raise
    return 0 < len(short) < len(longer) and bool(remote.model_lens)


async def _count_chat(remote: RemoteTokenizer, chat: JsonObject) -> int:
    return len(await remote.ids(Chat(chat), Caller()))


def _identity(cards: list[JsonObject]) -> Identity:
    keys = ("id", "root", "max_model_len", "owned_by")
    return tuple(tuple(map(card.get, keys)) for card in cards if not card.get("parent"))


def _other_weights(cards: list[JsonObject]) -> frozenset[str]:
    roots: Mapping[Any, Any] = {str(card.get("id")): card.get("root") for card in cards}
    first = next(iter(roots.values()), None)
    return frozenset(
        str(card.get("id"))
        for card in cards
        if roots.get(str(card.get("parent")), card.get("root")) != first
    )
