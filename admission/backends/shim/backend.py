"""The decision shim, together with the vLLM behind it, which serves every other route."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from admission.backends.base import (
    OTHER,
    PROBE_SECONDS,
    Ailing,
    Backend,
    Finding,
    Probe,
    Site,
    Tally,
)
from admission.backends.shim import decisions
from admission.backends.shim.billing import DecisionTally
from admission.backends.shim.decisions import DECISION_APIS, OPENAI_DECISIONS, decision_api
from admission.backends.shim.health import ShimHealth, check_same_shim, locate_vllm
from admission.backends.shim.loader import ShimFile, load_shim
from admission.backends.shim.rendering import Shim
from admission.backends.shim.reply import cut_refusal, reports_cut
from admission.backends.shim.trial import probe_billing
from admission.backends.shim.trim import context_limit, record_limit
from admission.backends.tokenizing import Tokenizing
from admission.backends.vllm.backend import Vllm
from admission.client import object_or_empty
from admission.counting.prompts import Caller
from admission.errors import Code, Refusal, not_ready
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.limits import Count

_FROM_HEALTH = "the shim's /health"


@dataclass(frozen=True, eq=False, kw_only=True)
class Front(Backend):
    """A shim that cannot be counted for yet. It knows only where requests would go."""

    apis = (*DECISION_APIS, *Vllm.apis)

    # None without --shim.
    file: ShimFile | None

    def match(self, raw_path: str, path: str) -> Api:
        found = decision_api(raw_path) or super().match(raw_path, path)
        # Any other spelling of a decision's path would reach vLLM, which has such routes too.
        return OTHER if found in DECISION_APIS and not decision_api(raw_path) else found

    def destination(self, api: Api, method: str, raw_path: str, has_body: bool) -> str | Refusal:
        upstream = self.site.settings.upstream
        if api is OPENAI_DECISIONS and self.file and not self.file.has("openai_request"):
            return Refusal(Code.NOT_FOUND, "This release of the shim has no /v1/decisions.")
        if method == "POST" and decision_api(raw_path):
            return upstream
        if api is OTHER and (has_body or method == "POST"):
            # The shim would leave the body unread, and take it for its next request.
            return Refusal(Code.NOT_FOUND, "The shim has no such route.")
        return super().destination(api, method, raw_path, has_body)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShimBackend(Front):
    kind = "shim"
    title = "the decision shim"
    closed = Vllm.closed
    ran_a_test = True

    file: ShimFile
    engine: Tokenizing
    # None while the shim is down or untested. vLLM's own routes go on meanwhile.
    shim: Shim | None = None

    @classmethod
    def before(cls, engine: Tokenizing, file: ShimFile, shim: Shim | None = None) -> Self:
        return cls(
            site=engine.site,
            origin=engine.origin,
            models=engine.models,
            model_len=engine.model_len,
            findings=engine.findings,
            counter=engine.counter,
            file=file,
            engine=engine,
            shim=shim,
        )

    async def recheck(self, probe: Probe) -> Self | None:
        health = await _read_health(probe, self.file)
        if isinstance(health, ShimHealth):
            if locate_vllm(self.site.settings, health) != self.origin:
                return None
            if self.shim and self.shim.health != health:
                raise self._without_shim("the shim has changed, and is being checked")
        engine = await self.engine.recheck(probe)
        if not engine:
            return None
        now = self if engine is self.engine else self.before(engine, self.file, self.shim)
        return await now.with_shim(probe, health)

    async def with_shim(self, probe: Probe, health: ShimHealth | str) -> Self:
        """Test the shim if it is new or in doubt. A string says why it is not healthy."""
        if isinstance(health, str):
            raise self._without_shim(health)
        # A shim can restart with another system prompt between two polls, and report the same.
        if self.shim and not probe.in_doubt:
            return self
        site, settings = self.site, self.site.settings
        shim = Shim(self.file, health, settings.shim_context_slack)
        if site.may_run:
            strict, probe.asking = settings.on_count_mismatch == "withhold", settings.upstream
            try:
                await probe_billing(
                    site.client, settings.upstream, shim, self.engine.counter, strict
                )
            except Refusal as refusal:
                if self.shim and refusal.code is Code.UPSTREAM_TIMEOUT:
                    raise
                raise self._without_shim(refusal.message) from None
        return self if self.shim else replace(self, shim=shim)

    def _without_shim(self, reason: str) -> Ailing:
        return Ailing(replace(self, shim=None), reason, spared=self.engine.apis)

    async def nudge(self) -> None:
        await self.engine.nudge()
        await self.site.client.call(
            self.site.settings.upstream, "/v1/models", timeout=PROBE_SECONDS
        )

    def match(self, raw_path: str, path: str) -> Api:
        return decision_api(raw_path) or self.engine.match(raw_path, path)

    def parse(self, api: Api, raw: bytes, content_type: str) -> JsonObject:
        if api in DECISION_APIS and self.shim:
            return decisions.parse(raw, content_type, self.shim)
        return self.engine.parse(api, raw, content_type)

    def read(self, api: Api, body: JsonObject) -> Job[Any]:
        if api in DECISION_APIS and self.shim:
            return decisions.read(api, body, self.shim)
        return self.engine.read(api, body)

    def tally(self, api: Api, job: Job[Any], caller: Caller, size: int) -> Tally:
        if api in DECISION_APIS and self.shim:
            caller.brings_key = False  # the shim sends vLLM none
            return DecisionTally(self.engine, self.shim, job.prompts[0], caller)
        return self.engine.tally(api, job, caller, size)

    def holds_reply(self, api: Api, job: Job[Any]) -> bool:
        return api in DECISION_APIS or self.engine.holds_reply(api, job)

    def check_reply(self, api: Api, count: Count, payload: bytes) -> None:
        if api in DECISION_APIS and self.shim:
            if not (answer := object_or_empty(payload)):
                why = "the shim answered 200 with no JSON object"
                raise Refusal(Code.UPSTREAM_UNREACHABLE, why)
            if reports_cut(answer, count):
                raise cut_refusal(self.shim, count)

    def mistrusts(self, api: Api, count: Count, billed: int) -> bool:
        """Some releases bill a cut record in full, so any difference at all is suspect."""
        return api in DECISION_APIS or super().mistrusts(api, count, billed)

    @property
    def engine_title(self) -> str:
        return self.engine.title

    def own_limits(self) -> Mapping[str, tuple[int | None, str]]:
        shim = self.shim
        return {
            "shim_record_tokens": (record_limit(shim) if shim else None, _FROM_HEALTH),
            "shim_context_tokens": (
                context_limit(shim) if shim else None,
                f"{_FROM_HEALTH} and --shim-context-slack",
            ),
        }

    def examine(self) -> Iterator[Finding]:
        yield from self.engine.examine()
        if not self.shim:
            return
        settings, health = self.site.settings, self.shim.health
        strict = settings.on_count_mismatch == "withhold"
        how = "billed a test decision as counted" if strict else "answered a test decision"
        yield Finding("ok", "shim", f"{settings.upstream} {how}")
        configured, running = self.file.contract.max_state_tokens, health.max_state_tokens
        # The latest shim's state_cap says that a variable, not a config, moved it.
        if configured != running and health.state_cap is None:
            yield Finding(
                "FAIL",
                "config",
                f"{self.file.config_path} has max_state_tokens {configured} where the running "
                f"shim has {running}; point --shim-config at the config it runs with",
            )


def stand_in(site: Site) -> Front:
    settings = site.settings
    assert settings.shim
    file = load_shim(settings.shim, settings.shim_config)
    return Front(site=site, origin=settings.vllm, file=file)


async def find(
    probe: Probe, last: Backend, find_engine: Callable[[str], Awaitable[Backend]]
) -> ShimBackend | None:
    """The shim and its vLLM, or None if the upstream is no shim and none was expected."""
    site, settings = probe.site, probe.site.settings
    if not (isinstance(last, Front) and last.file):
        if "shim" not in (await probe.get(settings.upstream, "/health")).body:
            return None
        reason = f"{settings.upstream} is a decision shim; pass --shim with its Python file"
        raise Ailing(Front(site=site, origin=settings.vllm, file=None), reason)
    health, origin = await _read_health(probe, last.file), last.origin
    with_address = health if isinstance(health, ShimHealth) else await _last_words(probe)
    if with_address:
        origin = locate_vllm(settings, with_address)
    if not origin:
        raise not_ready(str(health))
    front = last if last.kind else replace(last, origin=origin)
    try:
        await probe.get(origin, "/health", "start vLLM, or check --vllm")
        engine = await find_engine(origin)
    except Ailing as ailing:
        raise Ailing(front, ailing.reason) from None
    except Refusal as refusal:
        raise Ailing(front, refusal.message) from None
    if not isinstance(engine, Tokenizing):
        raise Ailing(front, f"the shim needs vLLM behind it, but {origin} is {engine.title}")
    return await ShimBackend.before(engine, last.file).with_shim(probe, health)


async def _read_health(probe: Probe, file: ShimFile) -> ShimHealth | str:
    """What the shim says of itself, or why it cannot be used."""
    upstream = probe.site.settings.upstream
    try:
        answer = await probe.get(upstream, "/health", "start the shim, or check --upstream")
        if "shim" not in answer.body:
            return (
                f"{upstream}/health answered {answer.status} and not as a shim does; "
                "point --upstream at the shim, or leave out --shim"
            )
        if answer.status != 200:
            why = "it is warming up" if answer.body.get("warming") else answer.body.get("error")
            return f"the shim's /health answered {answer.status}: {str(why)[:300]}"
        health = ShimHealth.read(answer.body)
        check_same_shim(file, health)
    except Refusal as refusal:
        if refusal.code is Code.UPSTREAM_TIMEOUT:
            raise
        return refusal.message
    return health


async def _last_words(probe: Probe) -> ShimHealth | None:
    """An unhealthy shim still says where its vLLM is, whose own fault may be the better advice."""
    try:
        return ShimHealth.read((await probe.get(probe.site.settings.upstream, "/health")).body)
    except Refusal:
        return None
