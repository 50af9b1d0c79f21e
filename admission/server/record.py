"""The closing step of every request: one log line, and its marks in the metrics."""

import asyncio
import time

from admission import logs
from admission.errors import Refusal
from admission.model import Admit
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics


class Recorder:
    """Records the requests that end in one turn of the event loop together, after their replies."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._ended: list[tuple[Exchange, float]] = []

    def add(self, exchange: Exchange) -> None:
        if not self._ended:
            asyncio.get_running_loop().call_soon(self._flush)
        self._ended.append((exchange, time.perf_counter()))

    def _flush(self) -> None:
        ended, self._ended = self._ended, []
        for exchange, at in ended:
            self._measure(exchange, at)
        logs.write([_log_line(exchange, at) for exchange, at in ended])

    def _measure(self, exchange: Exchange, ended_at: float) -> None:
        metrics, route, verdict = self._metrics, exchange.api.name, exchange.verdict
        outcome, refusal = _outcome(exchange)
        metrics.requests(route, outcome, refusal.code.value if refusal else "none").inc()
        if verdict and verdict.count and outcome != "checked":
            metrics.prompt_tokens(route).observe(verdict.count.longest)
            if isinstance(verdict, Admit) and verdict.output:
                metrics.output_limits(route, verdict.output.action).inc()
        if exchange.count_seconds is not None:
            metrics.count_seconds(route).observe(exchange.count_seconds)
        if exchange.sent_at is not None:
            metrics.upstream_seconds(route).observe(ended_at - exchange.sent_at)
            if not exchange.count and exchange.request.method == "POST":
                metrics.uncounted_posts(route).inc()


def _log_line(exchange: Exchange, ended_at: float) -> str:
    verdict, count = exchange.verdict, exchange.count or None
    output = verdict.output if isinstance(verdict, Admit) else None
    outcome, refusal = _outcome(exchange)
    failure = refusal.message if refusal and not refusal.blames_client else None
    fields = {
        "id": exchange.id,
        "method": exchange.request.method,
        "route": exchange.api.name,
        "status": exchange.status,
        "verdict": outcome,
        "code": refusal and refusal.code.value,
        "prompt_tokens": count and count.longest,
        "total_tokens": count and count.total,
        "exact": False if count and not count.exact else None,
        "billed_tokens": exchange.billed,
        "max_tokens": output and output.tokens,
        "limit": refusal and refusal.limit,
        "client_left": exchange.client_left or None,
        "reason": failure,
        "ms": round((ended_at - exchange.started) * 1000, 1),
    }
    return logs.line("warning" if failure else "info", "request", fields)


def _outcome(exchange: Exchange) -> tuple[str, Refusal | None]:
    if exchange.refusal:
        return "refused" if exchange.refusal.blames_client else "failed", exchange.refusal
    if exchange.sent_at is None:
        if exchange.client_left:
            return "abandoned", None
        return ("checked", exchange.objection) if exchange.verdict else ("answered", None)
    if exchange.objection:
        return "shadowed", exchange.objection
    return "admitted" if exchange.count else "forwarded", None
