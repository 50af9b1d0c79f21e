"""Watch the servers behind, and keep a gate that matches them, or the reason there is none."""

import asyncio
import contextlib
from dataclasses import replace
from typing import NoReturn

from admission import discovery
from admission.client import Answer, Client
from admission.counting.counter import Counter
from admission.counting.remote import RemoteTokenizer
from admission.dialects.routes import DecisionRoute, Route
from admission.discovery import Engine
from admission.errors import Code, Refusal, not_ready
from admission.gate import Gate
from admission.logs import log, log_crash
from admission.startup import Setup
from admission.vendor.health import ShimHealth, check_same_shim
from admission.vendor.probe import probe_billing
from admission.vendor.shim import Shim

_POLL_SECONDS = 1.0
# However many requests fail, the servers are asked no more often than this.
_LEAST_POLL_SECONDS = 0.1
_STARTING = "the proxy has not reached its upstream yet"


class Monitor:
    def __init__(self, setup: Setup, client: Client, *, probe_shim: bool = True) -> None:
        self._setup = setup
        self._settings = settings = setup.settings
        self._client = client
        self._probe_shim = probe_shim
        self._doubt = asyncio.Event()
        self._billing_in_doubt = False
        # Where a bill showed the local tokenizer wrong. The probes missed that, and would again.
        self._disproved: dict[Engine, str] = {}

        # None until the upstream has answered.
        self.upstream_is_shim: bool | None = True if setup.shim_file else None
        self.vllm_origin = settings.vllm or (None if setup.shim_file else settings.upstream)
        self.engine: Engine | None = None
        # Generation needs vLLM alone, so it goes on while only the shim is down.
        self.gate: Gate | None = None
        self._problem: str | None = _STARTING

    @property
    def problem(self) -> str | None:
        """Why the proxy is not ready, or None if it is."""
        return self._problem or (self.gate.counter.unusable if self.gate else None)

    def gate_for(self, route: Route) -> Gate:
        gate = self.gate
        if gate is None or (isinstance(route, DecisionRoute) and gate.shim is None):
            raise not_ready(self._problem or _STARTING)
        if gate.counter.unusable:
            raise not_ready(gate.counter.unusable)
        return gate

    def doubt(self, *, billing: bool = False) -> None:
        """A call failed, so look again now; with `billing`, at how the shim bills too."""
        self._billing_in_doubt |= billing
        self._doubt.set()

    async def watch(self) -> NoReturn:
        reported: str | None = _STARTING
        while True:
            try:
                await self.refresh()
            except Exception as error:
                log_crash("monitor_failed", error)
                self._lose_vllm("the proxy could not make sense of its upstream; see its log")
            if self.problem != reported:
                reported = self.problem
                self._report()
            await asyncio.sleep(_LEAST_POLL_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._doubt.wait(), _POLL_SECONDS - _LEAST_POLL_SECONDS)

    async def refresh(self) -> None:
        in_doubt = self._doubt.is_set()
        self._doubt.clear()
        answer = shim_health = None
        try:
            who = "the shim" if self._setup.shim_file else "the server"
            answer = await discovery.read_health(
                self._client, self._settings.upstream, who, "--upstream"
            )
            shim_health = self._read_upstream(answer)
        except Refusal as refusal:
            if not self._setup.shim_file:
                return self._lose_vllm(refusal.message)
            self._lose_shim(refusal.message)
        if not self.vllm_origin:
            return None

        try:
            same_server = self.vllm_origin == self._settings.upstream
            engine = await discovery.read_engine(
                self._client, self.vllm_origin, answer if same_server else None
            )
            gate = await self._gate_to(engine, in_doubt)
        except Refusal as refusal:
            return self._lose_vllm(refusal.message)

        if self._setup.shim_file and not shim_health:
            return None
        try:
            if shim_health:
                await self._adopt_shim(gate, shim_health)
        except Refusal as refusal:
            return self._lose_shim(refusal.message)
        self._problem = None
        return None

    def _read_upstream(self, answer: Answer) -> ShimHealth | None:
        file, upstream = self._setup.shim_file, self._settings.upstream
        if not file:
            self.upstream_is_shim = "shim" in answer.body
            if self.upstream_is_shim:
                raise not_ready(f"{upstream} is a decision shim; pass --shim with its Python file")
            return None
        health = discovery.read_shim_health(answer, upstream)
        self.vllm_origin = discovery.locate_vllm(self._settings, health)
        discovery.check_shim_up(answer)
        check_same_shim(file, health)
        return health

    async def _gate_to(self, engine: Engine, in_doubt: bool) -> Gate:
        if self.gate and engine == self.engine:
            remote = self.gate.counter.remote
            if in_doubt and remote:
                await remote.check()
            return self.gate
        if self.gate:
            self._lose_vllm("the server behind has changed, and is being checked")

        settings = self._settings
        counter = Counter(await self._find_tokenize(engine), self._setup.tokenizer)
        if engine in self._disproved:
            counter.disagreement = self._disproved[engine]
        else:
            await counter.compare_with_server()
        reported = counter.remote.model_len if counter.remote else None
        lengths = [one for one in (settings.max_model_len, engine.model_len, reported) if one]
        if not lengths:
            raise not_ready(
                f"{engine.origin} does not report its model's length; pass --max-model-len"
            )
        cuts_for_output = await discovery.cuts_for_output(self._client, engine)
        self.engine = engine
        self.gate = Gate(
            replace(self._setup.limits(min(lengths)), cuts_for_output=cuts_for_output),
            counter,
            allowed_processors=settings.logits_processor_pattern,
            reads_only_max_tokens=engine.is_kserve,
        )
        return self.gate

    async def _find_tokenize(self, engine: Engine) -> RemoteTokenizer | None:
        remote = RemoteTokenizer(self._client, engine.origin)
        try:
            await remote.check()
        except Refusal as refusal:
            if refusal.code is Code.NOT_READY and self._setup.tokenizer:
                return None
            raise
        return remote

    async def _adopt_shim(self, gate: Gate, health: ShimHealth) -> None:
        assert self._setup.shim_file
        # A shim can restart with another system prompt between two polls, and report the same.
        in_doubt, self._billing_in_doubt = self._billing_in_doubt, False
        if gate.shim and gate.shim.health != health:
            self._lose_shim("the shim has changed, and is being checked")
        elif gate.shim and not in_doubt:
            return
        shim = Shim(self._setup.shim_file, health, self._settings.shim_context_slack)
        if self._probe_shim:
            strict = self._settings.on_count_mismatch == "withhold"
            await probe_billing(self._client, self._settings.upstream, shim, gate.counter, strict)
        self.gate = replace(gate, shim=shim)

    def _lose_vllm(self, why: str) -> None:
        counter = self.gate.counter if self.gate else None
        # With no /tokenize to fall back on, a server that comes back gets a new chance.
        if self.engine and counter and counter.remote and counter.billed_otherwise:
            self._disproved[self.engine] = counter.billed_otherwise
        self.gate = self.engine = None
        self._problem = why

    def _lose_shim(self, why: str) -> None:
        self.gate = self.gate and replace(self.gate, shim=None)
        self._problem = why

    def _report(self) -> None:
        if self.problem or not self.gate:
            log("warning", "not_ready", reason=self.problem)
            return
        counter = self.gate.counter
        log("info", "ready", vllm=self.vllm_origin, max_model_len=self.gate.limits.model_len)
        if counter.disagreement:
            log("warning", "local_tokenizer_off", reason=counter.disagreement)
