"""Act on the comparison of each reply's usage with its count.

Usage that differs is a *mismatch*. It is logged and counted, it puts a local tokenizer in doubt,
and where the server may have cut the prompt it has the answer withheld.
"""

import asyncio
from dataclasses import replace
from functools import partial

from admission.backends.routes import Route
from admission.core.audit import Over, Short
from admission.core.count import Basis
from admission.core.endpoint import Cuts
from admission.core.errors import Refusal, count_mismatch
from admission.core.verdict import Verdict
from admission.gate.gate import Gate
from admission.gate.request import Request, charge_nothing
from admission.runtime.logs import log, timed
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics


class Auditor:
    """Audits the replies of one server."""

    def __init__(self, gate: Gate, metrics: Metrics) -> None:
        self._gate = gate
        self._metrics = metrics
        # One second opinion at a time is enough to find a tokenizer out.
        self._asking: asyncio.Task[object] | None = None

    def after_passing(self, exchange: Exchange, route: Route, request: Request) -> None:
        """Audit a reply that has gone to the client, and so must not keep it waiting."""
        _learn_from_usage(exchange)
        if not _is_mismatch(exchange):
            return
        self._report_mismatch(exchange)
        if self._asking is None or self._asking.done():
            # The request's share of the memory budget is given back before this task ends.
            request = replace(request, charge=charge_nothing)
            self._asking = asyncio.create_task(self._doubt_the_count(exchange, route, request))

    async def before_passing(
        self, exchange: Exchange, route: Route, request: Request, payload: bytes
    ) -> None:
        """Audit a reply that was held back. It raises if the reply must be withheld."""
        _learn_from_usage(exchange)
        if _is_mismatch(exchange):
            self._report_mismatch(exchange)
            # The fault may be the local tokenizer's, and the answer sound.
            recount = await self._doubt_the_count(exchange, route, request)
            if recount and recount.refusal:
                raise recount.refusal
            if recount and exchange.verdict:
                exchange.verdict = replace(exchange.verdict, count=recount.count)
        if route.endpoint:
            route.endpoint.check_reply(exchange.count, payload)
        if refusal := self.reason_to_withhold(exchange, route):
            raise refusal

    def reason_to_withhold(self, exchange: Exchange, route: Route) -> Refusal | None:
        """Give the error for a reply whose usage suggests a cut."""
        if self._gate.policy.settings.on_count_mismatch != "withhold":
            return None
        audit = exchange.audit
        # A prompt that is longer than was counted may have been longer still before a cut.
        cuts_unasked = route.endpoint and Cuts.UNASKED in route.endpoint.cuts
        if isinstance(audit, Short) or (isinstance(audit, Over) and cuts_unasked):
            return count_mismatch(exchange.count.total, exchange.usage or 0)
        return None

    def _report_mismatch(self, exchange: Exchange) -> None:
        self._metrics.mismatches.labels(exchange.api.name).inc()
        counted = exchange.count.total
        sentence = (
            f"The server reported {exchange.usage} tokens for a request counted at {counted}."
        )
        log(
            "warning",
            "count_mismatch",
            partial(timed, sentence),
            id=exchange.id,
            counted=counted,
            billed=exchange.usage,
        )

    async def _doubt_the_count(
        self, exchange: Exchange, route: Route, request: Request
    ) -> Verdict | None:
        """Give up a local tokenizer that was wrong. It gives the server's recount, if any."""
        count, counter = exchange.count, route.server.counter
        if counter is None:
            return None
        if count.basis is Basis.TRUSTED and request.body:
            # The usage may differ for some other reason, so only the server's count can decide.
            recount = await self._gate.recount(route, request)
            if recount.count and recount.count.total != count.total:
                why = f"it counted {count.total} tokens where /tokenize gave {recount.count.total}"
                counter.give_up_local(why)
            return recount
        # A large body is gone by now, and a count with a margin is for a server that cannot count.
        # So for those the usage decides.
        if count.basis is Basis.TRUSTED or (count.margin and isinstance(exchange.audit, Over)):
            why = f"it counted {count.total} tokens where the server reported {exchange.usage}"
            counter.give_up_local(why)
            self._gate.watch.doubt()
        return None


def _learn_from_usage(exchange: Exchange) -> None:
    """Confirm a count that was in doubt, or put in doubt those like one that was wrong."""
    identity = exchange.verdict.identity if exchange.verdict else None
    if identity is None:
        return
    identity.confirmations.note(exchange.count, exchange.usage)
    if exchange.count.basis is Basis.SERVER and _is_mismatch(exchange):
        identity.confirmations.disproved_apis.add(exchange.api.name)


def _is_mismatch(exchange: Exchange) -> bool:
    """A request that was forwarded under --shadow in spite of a refusal is expected to differ."""
    return exchange.objection is None and isinstance(exchange.audit, Short | Over)
