"""The closing step of every request: one log line, and its marks in the metrics."""

import time

from admission.errors import Refusal
from admission.logs import log
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics


def record(exchange: Exchange, metrics: Metrics) -> None:
    now, route, verdict = time.perf_counter(), exchange.route.name, exchange.verdict
    count, output = (verdict.count, verdict.output) if verdict else (None, None)
    outcome, refusal = _outcome(exchange)
    forwarded = exchange.sent_at is not None

    metrics.requests(route, outcome, refusal.code.value if refusal else "none").inc()
    if outcome != "checked":
        if count:
            metrics.prompt_tokens(route).observe(count.longest)
        if output:
            metrics.output_limits(route, output.action).inc()
    if exchange.count_seconds is not None:
        metrics.count_seconds(route).observe(exchange.count_seconds)
    if exchange.sent_at is not None:
        metrics.upstream_seconds(route).observe(now - exchange.sent_at)
    if forwarded and not count and exchange.request.method == "POST":
        metrics.uncounted_posts(route).inc()

    failed = refusal is not None and not refusal.blames_client
    log(
        "warning" if failed else "info",
        "request",
        id=exchange.id,
        method=exchange.request.method,
        route=route,
        status=exchange.status,
        verdict=outcome,
        code=refusal and refusal.code.value,
        prompt_tokens=count and count.longest,
        total_tokens=count and count.total,
        exact=False if count and not count.exact else None,
        billed_tokens=exchange.billed,
        max_tokens=output and output.tokens,
        limit=refusal and refusal.limit,
        client_left=exchange.client_left or None,
        reason=refusal.message if refusal and failed else None,
        ms=round((now - exchange.started) * 1000, 1),
    )


def _outcome(exchange: Exchange) -> tuple[str, Refusal | None]:
    if exchange.refusal:
        return "refused" if exchange.refusal.blames_client else "failed", exchange.refusal
    verdict = exchange.verdict
    if exchange.sent_at is None:
        if exchange.client_left:
            return "abandoned", None
        return ("checked", verdict.refusal) if verdict else ("answered", None)
    if verdict and verdict.refusal:
        return "shadowed", verdict.refusal
    return "admitted" if verdict else "forwarded", None
