"""Hold each reply's bill against the count, and a decision's answer back if they differ."""

from collections.abc import Awaitable, Callable

from admission.errors import Code, Refusal
from admission.gate import Gate
from admission.jsonbody import JsonObject
from admission.logs import log
from admission.policy.limits import Count
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics
from admission.vendor.reply import billed_tokens, cut_refusal, reports_cut


class Auditor:
    def __init__(self, metrics: Metrics, *, withholds: bool) -> None:
        self._metrics = metrics
        self._withholds = withholds

    def compare(self, exchange: Exchange, gate: Gate, count: Count, billed: int) -> bool:
        """Whether the bill is what the count said it would be; if not, that is logged."""
        exchange.billed = billed
        if count.agrees_with(billed):
            return True
        self._metrics.mismatches(exchange.route.name).inc()
        log("warning", "count_mismatch", id=exchange.id, counted=count.total, billed=billed)
        gate.counter.note_mismatch(count, billed)
        return False

    async def check_answer(
        self,
        exchange: Exchange,
        gate: Gate,
        answer: JsonObject,
        judge_again: Callable[[], Awaitable[object]],
    ) -> Count:
        """The count that the shim's answer stands on. Raises if it must be withheld."""
        assert gate.shim and exchange.verdict and exchange.verdict.count
        count, billed = exchange.verdict.count, billed_tokens(answer)
        if not answer:
            raise Refusal(Code.UPSTREAM_UNREACHABLE, "the shim answered 200 with no JSON object")
        if reports_cut(answer, count):
            raise cut_refusal(gate.shim, count)
        if billed is None or self.compare(exchange, gate, count, billed):
            return count
        if count.source == "local" and gate.counter.remote:
            # The fault may be the local tokenizer's, and the answer sound. vLLM's count decides.
            await judge_again()
            if exchange.verdict.refusal:
                raise exchange.verdict.refusal
            count = exchange.verdict.count
        if billed != count.total and self._withholds:
            raise Refusal(
                Code.COUNT_MISMATCH,
                f"the shim billed {billed} tokens for a request counted at {count.total}, "
                "so it may not have read all of it; its answer is withheld",
            )
        return count
