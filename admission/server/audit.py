"""Hold each reply's bill against the count, and hold back an answer that may be from a cut."""

import asyncio
from dataclasses import replace

from admission.backends.routes import Route
from admission.errors import Code, Refusal
from admission.gate import Gate, Request
from admission.logs import log
from admission.model import Admit, Refuse
from admission.policy.limits import Count
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics


class Auditor:
    def __init__(self, gate: Gate, metrics: Metrics) -> None:
        self._gate = gate
        self._metrics = metrics
        self._confirming: asyncio.Task[object] | None = None

    def after_passing(
        self, exchange: Exchange, route: Route, request: Request, admit: Admit
    ) -> None:
        """For a reply that has gone to the client. A second count must not keep it waiting."""
        billed = self._odd_bill(exchange, admit.count)
        if billed and (self._confirming is None or self._confirming.done()):
            unheld = replace(request, hold=lambda size: None)
            self._confirming = asyncio.create_task(self._gate.confirm(route, unheld, admit, billed))

    async def before_passing(
        self, exchange: Exchange, route: Route, request: Request, admit: Admit, payload: bytes
    ) -> Count:
        """The count that a held reply stands on. Raises if the reply must be withheld."""
        route.backend.check_reply(route.api, admit.count, payload)
        billed = self._odd_bill(exchange, admit.count)
        if billed is None:
            return admit.count
        # The fault may be the local tokenizer's, and the answer sound.
        again = await self._gate.confirm(route, request, admit, billed)
        if isinstance(again, Refuse):
            raise again.refusal
        exchange.verdict, count = replace(admit, count=again.count), again.count
        withholds = self._gate.rules.settings.on_count_mismatch == "withhold"
        if (
            withholds
            and billed != count.total
            and route.backend.mistrusts(route.api, count, billed)
        ):
            raise Refusal(
                Code.COUNT_MISMATCH,
                f"the server billed {billed} tokens for a request counted at {count.total}, "
                "so it may not have read all of it; its answer is withheld (--on-count-mismatch)",
            )
        return count

    def _odd_bill(self, exchange: Exchange, count: Count) -> int | None:
        """The bill, if it is not what the count said it would be. That is logged."""
        billed = exchange.billed
        if billed is None or count.agrees_with(billed):
            return None
        self._metrics.mismatches[exchange.api.name,] += 1
        log("warning", "count_mismatch", id=exchange.id, counted=count.total, billed=billed)
        return billed
