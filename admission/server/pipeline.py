"""The one path of a request that is meant for the server. `Pipeline.run` is all of it, in order."""

import time
from dataclasses import replace

from aiohttp import web

from admission.apis.replies import Answered
from admission.backends.routes import Route
from admission.backends.tokens import Tokens
from admission.core.count import Basis
from admission.core.errors import Refusal, not_ready
from admission.core.job import Caller
from admission.core.verdict import Verdict
from admission.gate.gate import Gate
from admission.gate.request import Request
from admission.proof.datasets.finder import RecordSearch
from admission.runtime.client import is_loopback
from admission.server.auditor import Auditor
from admission.server.auth import KEY_HEADERS
from admission.server.bookkeeper import Bookkeeper
from admission.server.capacity import Body, Reservation
from admission.server.exchange import Exchange
from admission.server.headers import writable
from admission.server.metrics import Metrics
from admission.server.relay import Relay
from admission.server.replying import Replying
from admission.server.searching import records_in

# A server that turns a web page away must get the chance to do so when it is asked for a count.
_SHOWN_WITH_A_COUNT = ("traceparent", "tracestate", "Origin")
_MOST_BYTES_KEPT = 1024 * 1024


class Pipeline:
    """Takes each request from its body to the end of its reply."""

    def __init__(self, gate: Gate, metrics: Metrics, record_search: RecordSearch | None) -> None:
        self._gate = gate
        self._record_search = record_search
        self._relay = Relay(gate.site)
        self._auditor = Auditor(gate, metrics)
        self.bookkeeper: Bookkeeper | None = None

    async def run(
        self, exchange: Exchange, route: Route, body: Body, reservation: Reservation
    ) -> web.StreamResponse:
        """Answer a request whose body has been read. It raises the refusal, if there is one."""
        request = self._request_of(exchange, route, body.content, reservation)
        if self._record_search and exchange.is_for_ledger:
            tokens = Tokens(self._gate.site, route.server.origin)
            exchange.records = await records_in(self._record_search, tokens, route, request)

        # Parse and judge.
        started = time.perf_counter()
        parsed = await self._gate.parse(route, request)
        exchange.fingerprints = parsed.fingerprints
        exchange.model = parsed.model
        exchange.listed_model = route.server.listed_name(parsed.model)
        exchange.only_scores = parsed.only_scores
        verdict = await self._gate.judge(parsed)
        del parsed  # it holds the calls that made the count, and a reply can take minutes
        if verdict.changed_body is not None and not exchange.is_shadowed:
            body.change_to(verdict.changed_body)
            exchange.written = verdict.output
            exchange.rewrote = verdict.rewrote
        verdict = replace(verdict, changed_body=None)
        request = replace(request, body=_kept_for_a_recount(body, verdict))
        self._note_verdict(exchange, route, verdict, started)
        if verdict.refusal:
            exchange.object_to(verdict.refusal)
        if isinstance(route.origin, Refusal):
            raise route.origin  # there is nowhere to send it, even under --shadow

        # Record.
        only_loads_a_model = route.endpoint and not verdict.count and not verdict.refusal
        if only_loads_a_model:
            exchange.is_for_ledger = False
        if self.bookkeeper and exchange.is_for_ledger:
            await self.bookkeeper.before_forwarding(exchange)

        # Confirm, relay and audit.
        try:
            await self._confirm_server(exchange, route, verdict)
            if verdict.answer:
                return _answered_already(exchange, verdict.answer, reservation)
            host = self._host_to_keep(exchange, route)
            reply = await self._relay.send(
                exchange, route.origin, host, body=body, keeps_body=bool(request.body)
            )
            async with reply:
                replying = Replying(self._relay, self._auditor, exchange, route, request, reply)
                response = await replying.pass_on(reservation, may_be_cut=verdict.may_cut)
        except Refusal:
            self._gate.watch.doubt()
            raise
        if exchange.refusal:
            self._gate.watch.doubt()  # the reply had begun, and then broke off or showed a cut
        return response

    async def check(
        self, exchange: Exchange, route: Route, body: bytes, reservation: Reservation
    ) -> Verdict:
        """Judge a request for /admission/check, and do no more."""
        started = time.perf_counter()
        request = self._request_of(exchange, route, body, reservation)
        verdict = await self._gate.verdict_on(route, request)
        self._note_verdict(exchange, route, verdict, started)
        return verdict

    async def fetch(self, exchange: Exchange, route: Route, path: str) -> web.StreamResponse:
        """Pass on a page of the model server's, whatever path the client asked for."""
        origin = route.server.origin
        if not origin:
            raise not_ready("the model's server has not been found yet")
        host = self._host_to_keep(exchange, route)
        async with await self._relay.send(exchange, origin, host, target=path) as reply:
            return await self._relay.stream(exchange, reply)

    def _request_of(
        self, exchange: Exchange, route: Route, body: bytes, reservation: Reservation
    ) -> Request:
        headers = exchange.request.headers
        brings_key = not self._gate.policy.settings.requires_key
        names = _SHOWN_WITH_A_COUNT + KEY_HEADERS if brings_key else _SHOWN_WITH_A_COUNT
        shown = {name: writable(headers[name]) for name in names if name in headers}
        if host := self._host_to_keep(exchange, route):
            shown["Host"] = host
        return Request(
            body,
            content_type=headers.get("Content-Type", ""),
            caller=Caller(
                headers=shown,
                user_agent=headers.get("User-Agent", ""),
                brings_key=brings_key,
                lifetime=reservation.lifetime,
            ),
            cap=exchange.sender.cap,
            charge=reservation.hold_derived,
            needs_fingerprints=exchange.is_for_ledger,
        )

    def _note_verdict(
        self, exchange: Exchange, route: Route, verdict: Verdict, started: float
    ) -> None:
        exchange.verdict = verdict
        if route.endpoint and not route.barrier:
            exchange.count_seconds = time.perf_counter() - started
            if verdict.refusal and not verdict.refusal.blames_client:
                self._gate.watch.doubt()

    async def _confirm_server(self, exchange: Exchange, route: Route, verdict: Verdict) -> None:
        """Object if the server that the request was counted for has gone since."""
        if verdict.identity is None:
            return
        try:
            await self._gate.watch.confirm(verdict.identity, route.api, ask=verdict.may_cut)
        except Refusal as refusal:
            exchange.object_to(refusal)

    def _host_to_keep(self, exchange: Exchange, route: Route) -> str | None:
        """A server on loopback may judge `Host` to keep web pages out. A key does that too."""
        if not route.server.judges_host or self._gate.policy.settings.requires_key:
            return None
        host = exchange.request.headers.get("Host")
        if host and isinstance(route.origin, str) and is_loopback(route.origin):
            return writable(host)
        return None


def _kept_for_a_recount(body: Body, verdict: Verdict) -> bytes:
    """Give the body if the auditor may need it, which is only after a count in this process."""
    is_local = verdict.count.basis is Basis.TRUSTED
    return body.content if is_local and len(body.content) <= _MOST_BYTES_KEPT else b""


def _answered_already(exchange: Exchange, answer: bytes, reservation: Reservation) -> web.Response:
    """Reply with what the count has made, as it does for embeddings on Ollama."""
    reservation.add(len(answer))
    exchange.sent_at = time.perf_counter()
    exchange.usage = exchange.count.total
    exchange.answer = Answered(exchange.usage)
    return exchange.reply(answer)
