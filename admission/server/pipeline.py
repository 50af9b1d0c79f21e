"""The one path of a request that is meant for the server: judge, relay, audit the reply."""

import time

import aiohttp
from aiohttp import web

from admission.backends.routes import Route
from admission.client import is_loopback
from admission.dialects.replies import ReplyScanner
from admission.errors import Refusal
from admission.gate import Gate, Request
from admission.model import Admit, Refuse, Verdict
from admission.server.audit import Auditor
from admission.server.auth import KEY_HEADERS
from admission.server.bookkeeper import Bookkeeper
from admission.server.capacity import Reservation
from admission.server.exchange import Exchange
from admission.server.headers import writable
from admission.server.metrics import Metrics
from admission.server.relay import Relay, is_stream

# A server that turns a web page away must get the chance to do so when it is asked for a count.
_SHOWN_WITH_A_COUNT = ("traceparent", "tracestate", "Origin")


class Pipeline:
    def __init__(self, gate: Gate, metrics: Metrics) -> None:
        self._gate = gate
        self._auditor = Auditor(gate, metrics)
        self._relay = Relay(gate.site.client)
        self.bookkeeper: Bookkeeper | None = None

    async def run(
        self, exchange: Exchange, route: Route, body: bytes, reservation: Reservation
    ) -> web.StreamResponse:
        settings = self._gate.rules.settings
        request = self.request_of(exchange, route, body, reservation)
        verdict = await self.judge(exchange, route, request)
        if isinstance(verdict, Refuse):
            if not settings.shadow:
                raise verdict.refusal
        elif verdict.output and not settings.shadow:
            reservation.hold_derived(len(verdict.body))
            body, exchange.written = verdict.body, verdict.output
        if isinstance(route.origin, Refusal):
            raise route.origin
        if self.bookkeeper and exchange.for_ledger:
            # A request to a counted route that has no prompt only loads or unloads a model.
            exchange.for_ledger = bool(exchange.objection or verdict.count or not route.api.read)
            if exchange.for_ledger:
                await self.bookkeeper.before_forwarding(exchange)
        held = isinstance(verdict, Admit) and verdict.may_cut
        exchange.sent_at = time.perf_counter()
        try:
            async with await self._relay.send(
                exchange,
                route.origin,
                body,
                swaps_key=settings.requires_key,
                host=request.headers.get("Host"),
                decompress=held,
            ) as reply:
                if held and reply.status == 200 and not is_stream(reply):
                    return await self._check_then_pass(exchange, route, request, reply, reservation)
                return await self._pass_then_check(exchange, route, request, reply, held)
        except Refusal:
            self._gate.watch.doubt()
            raise

    async def judge(self, exchange: Exchange, route: Route, request: Request) -> Verdict:
        started = time.perf_counter()
        exchange.verdict = verdict = await self._gate.judge(route, request)
        if route.api.read and not route.barrier:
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
        if route.backend.judges_host and (host := self._host_to_keep(exchange, route)):
            shown["Host"] = host
        return Request(
            body,
            headers.get("Content-Type", ""),
            shown,
            brings_key,
            exchange.sender.cap,
            reservation.hold_derived,
            fingerprints=exchange.fingerprints if exchange.for_ledger else None,
        )

    async def fetch(self, exchange: Exchange, route: Route, path: str) -> web.StreamResponse:
        """Pass on a page of the model server's, whatever path the client asked for."""
        origin = route.backend.destination(exchange.api, "GET", path, False)
        if isinstance(origin, Refusal):
            raise origin
        exchange.sent_at = time.perf_counter()
        swaps_key, host = (
            self._gate.rules.settings.requires_key,
            self._host_to_keep(exchange, route),
        )
        sending = self._relay.send(
            exchange, origin, b"", swaps_key=swaps_key, host=host, target=path
        )
        async with await sending as reply:
            return await self._relay.stream(exchange, reply, lambda piece: None)

    def _host_to_keep(self, exchange: Exchange, route: Route) -> str | None:
        """A server on loopback may judge `Host` to keep web pages out. A key does that too."""
        if not route.backend.judges_host or self._gate.rules.settings.requires_key:
            return None
        host = exchange.request.headers.get("Host")
        local = isinstance(route.origin, str) and is_loopback(route.origin)
        return writable(host) if host and local else None

    async def _pass_then_check(
        self,
        exchange: Exchange,
        route: Route,
        request: Request,
        reply: aiohttp.ClientResponse,
        decompressed: bool,
    ) -> web.StreamResponse:
        streamed = is_stream(reply)
        scanner = ReplyScanner(route.api.bill, streamed=streamed)
        try:
            response = await self._relay.stream(
                exchange, reply, scanner.feed, decompressed=decompressed
            )
        finally:
            # Many clients hang up on a stream's last event, without waiting for its end.
            whole = not exchange.refusal and (streamed or reply.content.at_eof())
            # The usage in part of a stream is no bill: it may be for one prompt of several.
            if reply.status == 200 and whole and scanner.finished():
                exchange.note_answer(scanner)
                if exchange.billed and isinstance(exchange.verdict, Admit):
                    self._auditor.after_passing(exchange, route, request, exchange.verdict)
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
        admit, shadow = exchange.verdict, self._gate.rules.settings.shadow
        assert isinstance(admit, Admit)
        payload, scanner = (
            await self._relay.read(reply, reservation.add),
            ReplyScanner(route.api.bill),
        )
        scanner.feed(payload)
        exchange.note_answer(scanner)
        try:
            count = await self._auditor.before_passing(exchange, route, request, admit, payload)
        except Refusal as refusal:
            if not shadow:
                raise
            exchange.verdict = Refuse(refusal.detached(), admit.count)
        else:
            if route.api.annotate and not shadow:
                payload = route.api.annotate(payload, count)
        return await self._relay.respond(exchange, reply, payload)
