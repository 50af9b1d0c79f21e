"""Act on each reply's audit: log an odd bill, doubt the count, and withhold what may be cut."""

import asyncio
from dataclasses import replace

from admission.backends.routes import Route
from admission.core.audit import Over, Short
from admission.core.count import Basis
from admission.core.errors import Refusal, count_mismatch
from admission.core.server import Cuts
from admission.core.verdict import Admit, Refuse, Verdict
from admission.gate.gate import Gate, Request
from admission.runtime.logs import log
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics


class Auditor:
    def __init__(self, gate: Gate, metrics: Metrics) -> None:
        self._gate = gate
        self._metrics = metrics
        self._recounting: asyncio.Task[object] | None = None

    def after_passing(self, exchange: Exchange, route: Route, request: Request) -> None:
        """For a reply that has gone to the client. A second count must not keep it waiting."""
        if self._is_odd(exchange) and (self._recounting is None or self._recounting.done()):
            unheld = replace(request, hold=lambda size: None)
            self._recounting = asyncio.create_task(self._recount(exchange, route, unheld))

    async def before_passing(
        self, exchange: Exchange, route: Route, request: Request, payload: bytes
    ) -> None:
        """Raises if a reply that was held back must be withheld."""
        if self._is_odd(exchange):
            # The fault may be the local tokenizer's, and the answer sound.
            again = await self._recount(exchange, route, request)
            if isinstance(again, Refuse):
                raise again.refusal
            exchange.verdict = again
        if route.endpoint and route.endpoint.vet:
            route.endpoint.vet(exchange.count, payload)
        if refusal := self.reason_to_withhold(exchange, route):
            raise refusal

    def reason_to_withhold(self, exchange: Exchange, route: Route) -> Refusal | None:
        """Give the error for a reply whose usage suggests a cut."""
        if self._gate.rules.settings.on_count_mismatch != "withhold":
            return None
        # A prompt that is longer than was counted may have been longer still before a cut.
        cuts_unasked = route.endpoint and Cuts.UNASKED in route.endpoint.cuts
        audit = exchange.audit
        if isinstance(audit, Short) or (isinstance(audit, Over) and cuts_unasked):
            return count_mismatch(exchange.count.total, exchange.usage or 0)
        return None

    def _is_odd(self, exchange: Exchange) -> bool:
        if not (isinstance(exchange.verdict, Admit) and isinstance(exchange.audit, Short | Over)):
            return False
        self._metrics.mismatches.labels(exchange.api.name).inc()
        counted, billed = exchange.count.total, exchange.usage
        log("warning", "count_mismatch", id=exchange.id, counted=counted, billed=billed)
        return True

    async def _recount(self, exchange: Exchange, route: Route, request: Request) -> Verdict:
        """Where the server can count, only its own count can disprove a local tokenizer."""
        verdict, count, counter = exchange.verdict, exchange.count, route.server.counter
        assert verdict
        if counter and count.margin and isinstance(exchange.audit, Over):
            why = f"it counted {count.total} tokens where the server reported {exchange.usage}"
            counter.give_up_local(why)
            self._gate.watch.doubt()
        elif counter and count.basis is Basis.LOCAL:
            remotely = replace(request.caller, may_count_locally=False)
            verdict = await self._gate.judge(
                route, replace(request, caller=remotely, fingerprints=None)
            )
            if verdict.count and (theirs := verdict.count.total) != count.total:
                counter.give_up_local(
                    f"it counted {count.total} tokens where /tokenize gave {theirs}"
                )
        return verdict
