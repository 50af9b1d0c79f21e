"""The one path of a request that is meant for the server."""

import time
from contextlib import aclosing

import aiohttp
from aiohttp import web

from admission.apis.replies import Answered, ReplyScanner
from admission.apis.stops import marked_event, marked_reply
from admission.backends.routes import Route
from admission.backends.tokens import Tokens
from admission.core.errors import Refusal, not_ready
from admission.core.job import Caller
from admission.core.verdict import Admit, Refuse, Verdict
from admission.gate.gate import Gate, Request
from admission.proof.datasets.finder import RecordSearch
from admission.runtime.client import is_loopback
from admission.server.auditor import Auditor
from admission.server.auth import KEY_HEADERS
from admission.server.bookkeeper import Bookkeeper
from admission.server.capacity import Reservation
from admission.server.checkedstream import checked_pieces
from admission.server.exchange import Exchange
from admission.server.headers import encoding_of, writable
from admission.server.metrics import Metrics
from admission.server.relay import Relay, is_stream
from admission.server.searching import records_in

# A server that turns a web page away must get the chance to do so when it is asked for a count.
_SHOWN_WITH_A_COUNT = ("traceparent", "tracestate", "Origin")


class Pipeline:
    def __init__(self, gate: Gate, metrics: Metrics, finder: RecordSearch | None) -> None:
        self._finder = finder
        self._gate = gate
        self._auditor = Auditor(gate, metrics)
        self._relay = Relay(gate.site)
        self.bookkeeper: Bookkeeper | None = None

    async def run(
        self, exchange: Exchange, route: Route, body: bytes, reservation: Reservation
    ) -> web.StreamResponse:
        """Judge, record, confirm, relay and audit."""
        request = self.request_of(exchange, route, body, reservation)
        if self._finder and exchange.for_ledger:
            tokens = Tokens(self._gate.site, route.server.origin)
            exchange.records = await records_in(self._finder, tokens, route, request)
        verdict = await self.judge(exchange, route, request)
        if isinstance(verdict, Refuse):
            self._refuse(exchange, verdict.refusal)
        elif (verdict.output or verdict.rewrote) and not self._gate.rules.settings.shadow:
            reservation.hold_derived(len(verdict.body))
            body = verdict.body
            exchange.written = verdict.output
            exchange.rewrote = verdict.rewrote
        if isinstance(route.origin, Refusal):
            raise route.origin
        # A request to a counted route that has no prompt only loads or unloads a model.
        exchange.for_ledger &= bool(exchange.objection or verdict.count or not route.endpoint)
        if self.bookkeeper and exchange.for_ledger:
            await self.bookkeeper.before_forwarding(exchange)
        held = isinstance(verdict, Admit) and verdict.may_cut
        try:
            await self._confirm(exchange, route, verdict)
            if isinstance(verdict, Admit) and verdict.answer:
                return _answered_already(exchange, verdict.answer, reservation)
            host = self._host_to_keep(exchange, route)
            async with await self._relay.send(exchange, route.origin, body, host) as reply:
                if held and reply.status == 200 and is_stream(reply) and route.api.error_event:
                    return await self._pass_and_check_the_end(exchange, route, request, reply)
                if held and reply.status == 200 and not is_stream(reply):
                    return await self._check_then_pass(exchange, route, request, reply, reservation)
                return await self._pass_then_check(exchange, route, request, reply)
        except Refusal:
            self._gate.watch.doubt()
            raise

    async def judge(self, exchange: Exchange, route: Route, request: Request) -> Verdict:
        started = time.perf_counter()
        exchange.verdict = verdict = await self._gate.judge(route, request)
        if route.endpoint and not route.barrier:
            exchange.count_seconds = time.perf_counter() - started
            if isinstance(verdict, Refuse) and not verdict.refusal.blames_client:
                self._gate.watch.doubt()
        return verdict

    def request_of(
        self, exchange: Exchange, route: Route, body: bytes, reservation: Reservation
    ) -> Request:
        headers, brings_key = exchange.request.headers, not self._gate.rules.settings.requires_key
        names = _SHOWN_WITH_A_COUNT + KEY_HEADERS if brings_key else _SHOWN_WITH_A_COUNT
        shown = {name: writable(headers[name]) for name in names if name in headers}
        if host := self._host_to_keep(exchange, route):
            shown["Host"] = host
        return Request(
            body,
            headers.get("Content-Type", ""),
            Caller(headers=shown, brings_key=brings_key, lifetime=reservation.lifetime),
            exchange.sender.cap,
            reservation.hold_derived,
            exchange.fingerprints if exchange.for_ledger else None,
        )

    async def fetch(self, exchange: Exchange, route: Route, path: str) -> web.StreamResponse:
        """Pass on a page of the model server's, whatever path the client asked for."""
        if not (origin := route.server.origin):
            raise not_ready("the model's server has not been found yet")
        host = self._host_to_keep(exchange, route)
        async with await self._relay.send(exchange, origin, b"", host, path) as reply:
            return await self._relay.stream(exchange, reply, lambda piece: None)

    def _refuse(self, exchange: Exchange, refusal: Refusal) -> None:
        """Under --shadow it is only noted."""
        if not self._gate.rules.settings.shadow:
            raise refusal
        exchange.verdict = Refuse(refusal.detached(), exchange.count, exchange.unread)

    async def _confirm(self, exchange: Exchange, route: Route, verdict: Verdict) -> None:
        if isinstance(verdict, Admit) and verdict.identity:
            try:
                await self._gate.watch.confirm(verdict.identity, route.api, ask=verdict.may_cut)
            except Refusal as refusal:
                self._refuse(exchange, refusal)

    def _host_to_keep(self, exchange: Exchange, route: Route) -> str | None:
        """A server on loopback may judge `Host` to keep web pages out. A key does that too."""
        if not route.server.judges_host or self._gate.rules.settings.requires_key:
            return None
        host = exchange.request.headers.get("Host")
        local = isinstance(route.origin, str) and is_loopback(route.origin)
        return writable(host) if host and local else None

    async def _pass_then_check(
        self, exchange: Exchange, route: Route, request: Request, reply: aiohttp.ClientResponse
    ) -> web.StreamResponse:
        streamed = is_stream(reply)
        scanner = ReplyScanner(route.api, streamed=streamed, encoding=encoding_of(reply.headers))
        # A download or an error is nothing to audit.
        is_audited = reply.status == 200 and exchange.request.method != "GET"
        try:
            response = await self._relay.stream(
                exchange, reply, scanner.feed if is_audited else lambda piece: None
            )
        finally:
            # Many clients hang up on a stream's last event, without waiting for its end.
            if not exchange.refusal and (streamed or reply.content.at_eof()):
                exchange.answer = scanner.answered()
                exchange.usage = exchange.answer.usage if exchange.answer else None
                self._auditor.after_passing(exchange, route, request)
        if exchange.refusal:
            self._gate.watch.doubt()
        return response

    async def _pass_and_check_the_end(
        self, exchange: Exchange, route: Route, request: Request, reply: aiohttp.ClientResponse
    ) -> web.StreamResponse:
        """Pass a stream on, and end it in an error if its usage suggests a cut."""
        scanner = ReplyScanner(route.api, streamed=True)

        def conclude(closing_events: list[bytes]) -> tuple[bytes, bool]:
            exchange.answer = scanner.answered()
            exchange.usage = scanner.usage()
            if refusal := self._auditor.reason_to_withhold(exchange, route):
                self._auditor.after_passing(exchange, route, request)
                if not self._gate.rules.settings.shadow:
                    return exchange.end_stream_with(refusal), False
                self._refuse(exchange, refusal)
            if route.api.mark_stop and exchange.reached_written_limit:
                mark_stop = route.api.mark_stop
                closing_events = [marked_event(event, mark_stop) for event in closing_events]
            return b"".join(closing_events), True

        try:
            async with aclosing(checked_pieces(reply, scanner.feed, conclude)) as pieces:
                response = await self._relay.stream_changed(exchange, reply, pieces)
        finally:
            # Many clients hang up on a stream's last event, without waiting for its end.
            if not exchange.refusal:
                self._auditor.after_passing(exchange, route, request)
        if exchange.refusal:
            self._gate.watch.doubt()
        return response

    async def _check_then_pass(
        self,
        exchange: Exchange,
        route: Route,
        request: Request,
        reply: aiohttp.ClientResponse,
        reservation: Reservation,
    ) -> web.StreamResponse:
        payload, scanner = await self._relay.read(reply, reservation.hold), ReplyScanner(route.api)
        scanner.feed(payload)
        # A client may make an answer of a reply that is none here, so any bill in it counts.
        exchange.answer, exchange.usage = scanner.answered(), scanner.usage()
        try:
            await self._auditor.before_passing(exchange, route, request, payload)
        except Refusal as refusal:
            self._refuse(exchange, refusal)
        if route.api.mark_stop and exchange.reached_written_limit:
            payload = marked_reply(payload, route.api.mark_stop)
        if route.api.annotate and exchange.answer and not self._gate.rules.settings.shadow:
            payload = route.api.annotate(payload, exchange.count)
        return await self._relay.respond(exchange, reply, payload)


def _answered_already(exchange: Exchange, answer: bytes, reservation: Reservation) -> web.Response:
    reservation.add(len(answer))
    exchange.sent_at, exchange.usage = time.perf_counter(), exchange.count.total
    exchange.answer = Answered(exchange.usage, False)
    return exchange.reply(answer)
