"""The path of a request that is meant for a server: judge it, relay it, check the reply."""

import asyncio
import json
import time
from functools import partial

from aiohttp import web

from admission.client import Client, object_or_empty
from admission.counting.prompts import Caller
from admission.dialects import envelopes
from admission.dialects.routes import (
    DecisionRoute,
    Target,
    UnguardedRoute,
    VllmRoute,
    decision_route,
)
from admission.errors import Code, Refusal, not_ready
from admission.gate import Gate, Verdict
from admission.monitor import Monitor
from admission.server.audit import Auditor
from admission.server.auth import KEY_HEADERS
from admission.server.exchange import Exchange
from admission.server.headers import writable
from admission.server.metrics import Metrics
from admission.server.relay import Relay
from admission.server.usage import UsageScanner
from admission.settings import Settings

_TRACE_HEADERS = ("traceparent", "tracestate")


class Forwarder:
    def __init__(
        self, settings: Settings, client: Client, monitor: Monitor, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._monitor = monitor
        self._auditor = Auditor(metrics, withholds=settings.on_count_mismatch == "withhold")
        self._clients_hold_key = settings.api_key is None
        self._relay = Relay(client, swaps_key=not self._clients_hold_key)
        self._shown_to_counter = _TRACE_HEADERS + (KEY_HEADERS if self._clients_hold_key else ())

    async def judge(self, exchange: Exchange, raw: bytes, path: str) -> Gate | None:
        """Record the verdict, if the route calls for one, and return the gate that gave it."""
        route, headers = exchange.route, exchange.request.headers
        started = time.perf_counter()
        try:
            if isinstance(route, UnguardedRoute):
                if self._monitor.upstream_is_shim and not self._settings.shim:
                    self._monitor.gate_for(route)  # "pass --shim" is the better advice
                raise route.refusal(path)
            if not isinstance(route, VllmRoute | DecisionRoute):
                return None
            gate = self._monitor.gate_for(route)
        except Refusal as refusal:
            exchange.verdict = Verdict(refusal=refusal.detached())
            return None
        shown = {
            name: writable(headers[name]) for name in self._shown_to_counter if name in headers
        }
        caller = Caller(None, shown, self._clients_hold_key)
        exchange.verdict = verdict = await gate.judge(
            route, raw, headers.get("Content-Type", ""), caller
        )
        exchange.count_seconds = time.perf_counter() - started
        if verdict.refusal and not verdict.refusal.blames_client:
            self._monitor.doubt()
        return gate

    async def forward(self, exchange: Exchange, raw: bytes) -> web.StreamResponse:
        # Requests that arrive together take each phase together, while its code is in the
        # processor's cache. Under load that is worth about a tenth of the throughput.
        await asyncio.sleep(0)
        gate = await self.judge(exchange, raw, exchange.request.rel_url.raw_path)
        await asyncio.sleep(0)
        verdict = exchange.verdict
        if verdict:
            # A route that the shim lacks is no more there under --shadow.
            if verdict.refusal and (
                not self._settings.shadow or verdict.refusal.code is Code.NOT_FOUND
            ):
                raise verdict.refusal
            if verdict.rewritten and not self._settings.shadow:
                raw, exchange.rewritten = verdict.rewritten, True
        origin = self._destination(exchange, raw)
        exchange.sent_at = time.perf_counter()
        try:
            if gate and gate.shim and isinstance(exchange.route, DecisionRoute):
                response = await self._decide(exchange, gate, origin, raw)
            else:
                response = await self._pass_on(exchange, gate, origin, raw)
        except Refusal as refusal:
            self._monitor.doubt(billing=refusal.code is Code.COUNT_MISMATCH)
            raise
        if exchange.refusal:
            self._monitor.doubt()
        return response

    async def vllm_metrics(self, exchange: Exchange) -> web.StreamResponse:
        origin = self._vllm_origin()
        exchange.sent_at = time.perf_counter()
        async with await self._relay.send(exchange, origin, b"", target="/metrics") as reply:
            return await self._relay.stream(exchange, reply, lambda piece: None)

    def _destination(self, exchange: Exchange, raw: bytes) -> str:
        request, is_shim = exchange.request, self._monitor.upstream_is_shim
        carries_body = bool(raw) or request.method == "POST"
        may_be_unknown_shim = is_shim is not False and not self._settings.shim
        if carries_body and may_be_unknown_shim and not self._settings.shadow:
            raise not_ready(self._monitor.problem or "the upstream has not answered yet")
        if exchange.route.target is Target.VLLM:
            return self._vllm_origin()
        is_decision = request.method == "POST" and decision_route(request.rel_url.raw_path)
        if carries_body and is_shim and not is_decision:
            # The shim would leave the body unread, and take it for its next request.
            raise Refusal(Code.NOT_FOUND, "The shim has no such route.")
        return self._settings.upstream

    def _vllm_origin(self) -> str:
        if not self._monitor.vllm_origin:
            raise not_ready(self._monitor.problem or "vLLM has not been found yet")
        return self._monitor.vllm_origin

    async def _pass_on(
        self, exchange: Exchange, gate: Gate | None, origin: str, raw: bytes
    ) -> web.StreamResponse:
        scanner = UsageScanner()
        async with await self._relay.send(exchange, origin, raw) as reply:
            response = await self._relay.stream(exchange, reply, scanner.feed)
        count = exchange.verdict.count if exchange.verdict else None
        if gate and count and reply.status == 200 and (billed := scanner.prompt_tokens()):
            self._auditor.compare(exchange, gate, count, billed)
        return response

    async def _decide(
        self, exchange: Exchange, gate: Gate, origin: str, raw: bytes
    ) -> web.StreamResponse:
        async with await self._relay.send(exchange, origin, raw, decompress=True) as reply:
            payload = await self._relay.read(reply)
        verdict = exchange.verdict
        assert verdict
        if reply.status == 200 and not verdict.refusal:
            answer = object_or_empty(payload)
            try:
                judge_again = partial(self.judge, exchange, raw, "")
                count = await self._auditor.check_answer(exchange, gate, answer, judge_again)
            except Refusal as refusal:
                if not self._settings.shadow:
                    raise
                exchange.verdict = Verdict(verdict.count, refusal.detached())
            else:
                if exchange.route.envelope is envelopes.system_one and not self._settings.shadow:
                    answer["_admission"] = envelopes.system_one_counts(count)
                    payload = json.dumps(answer).encode()
        return self._relay.respond(exchange, reply, payload)
