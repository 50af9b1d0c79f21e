"""Pass one reply to its client, and have it audited. When that happens depends on the reply.

| The reply                            | It is audited                                   |
| ------------------------------------ | ----------------------------------------------- |
| From a server that cannot have cut   | After it has gone                               |
| Perhaps from a cut prompt            | Before any of it goes, and may then be withheld |
| A stream, perhaps from a cut prompt  | Before its closing events go                    |
"""

from contextlib import aclosing
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from admission.apis.replies import ReplyScanner
from admission.apis.stops import marked_event, marked_reply
from admission.backends.routes import Route
from admission.core.errors import Refusal
from admission.gate.request import Request
from admission.server.auditor import Auditor
from admission.server.capacity import Reservation
from admission.server.checkedstream import Ending, checked_pieces
from admission.server.exchange import Exchange
from admission.server.headers import encoding_of
from admission.server.relay import Relay, is_stream


@dataclass(frozen=True, slots=True)
class Replying:
    """One reply, whose head has come from the server."""

    relay: Relay
    auditor: Auditor
    exchange: Exchange
    route: Route
    request: Request
    reply: aiohttp.ClientResponse

    async def pass_on(self, reservation: Reservation, *, may_be_cut: bool) -> web.StreamResponse:
        """Send the reply to the client. It raises if the reply is withheld."""
        if self.reply.status != 200 or self.exchange.request.method == "GET":
            return await self.relay.stream(self.exchange, self.reply)  # it is nothing to audit
        if may_be_cut and not is_stream(self.reply):
            return await self._audit_then_pass(reservation)
        if may_be_cut and self.route.api.error_event:
            return await self._pass_and_audit_the_end()
        return await self._pass_then_audit()

    async def _pass_then_audit(self) -> web.StreamResponse:
        exchange, reply = self.exchange, self.reply
        streamed = is_stream(reply)
        encoding = encoding_of(reply.headers)
        scanner = ReplyScanner(self.route.api, streamed=streamed, encoding=encoding)
        try:
            return await self.relay.stream(exchange, reply, scanner.feed)
        finally:
            # Many clients hang up on a stream's last event, which cancels the line above.
            if not exchange.refusal and (streamed or reply.content.at_eof()):
                exchange.answer = scanner.answered()
                exchange.usage = exchange.answer.usage if exchange.answer else None
                self.auditor.after_passing(exchange, self.route, self.request)

    async def _audit_then_pass(self, reservation: Reservation) -> web.StreamResponse:
        exchange, api = self.exchange, self.route.api
        payload = await self.relay.read(self.reply, reservation.hold)
        scanner = ReplyScanner(api)
        scanner.feed(payload)
        exchange.answer = scanner.answered()
        # A client may make an answer of a reply that is none here, so any usage in it counts.
        exchange.usage = scanner.usage()
        try:
            await self.auditor.before_passing(exchange, self.route, self.request, payload)
        except Refusal as refusal:
            exchange.object_to(refusal)
        if api.mark_stop and exchange.reached_written_limit:
            payload = marked_reply(payload, api.mark_stop)
        if api.add_counts and exchange.answer and not exchange.is_shadowed:
            payload = api.add_counts(payload, exchange.count)
        return await self.relay.respond(exchange, self.reply, payload)

    async def _pass_and_audit_the_end(self) -> web.StreamResponse:
        exchange, api = self.exchange, self.route.api
        scanner = ReplyScanner(api, streamed=True)

        def conclude(closing_events: list[bytes]) -> Ending:
            exchange.answer = scanner.answered()
            exchange.usage = scanner.usage()
            refusal = self.auditor.reason_to_withhold(exchange, self.route)
            if refusal and not exchange.is_shadowed:
                return Ending(exchange.end_stream_with(refusal), is_final=True)
            if api.mark_stop and exchange.reached_written_limit:
                closing_events = [marked_event(event, api.mark_stop) for event in closing_events]
            return Ending(b"".join(closing_events), is_final=False)

        try:
            async with aclosing(checked_pieces(self.reply, scanner.feed, conclude)) as pieces:
                return await self.relay.stream_changed(exchange, self.reply, pieces)
        finally:
            self.auditor.after_passing(exchange, self.route, self.request)
            held_back = self.auditor.reason_to_withhold(exchange, self.route)
            if held_back and exchange.is_shadowed:
                exchange.object_to(held_back)
