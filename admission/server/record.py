"""The closing step of every request: its metrics and its line in the log."""

import time
from functools import partial

from admission.runtime.logs import log
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics
from admission.server.terminal import describe


def record(exchange: Exchange, metrics: Metrics) -> None:
    ended_at, (outcome, refusal) = time.perf_counter(), exchange.outcome()
    route, count, verdict = exchange.api.name, exchange.count, exchange.verdict
    output = verdict.output if verdict else None
    metrics.requests.labels(route, outcome, refusal.code.value if refusal else "none").inc()
    if exchange.sender.name is not None:
        metrics.client_requests.labels(exchange.sender.name, outcome).inc()
    if count and outcome != "checked":
        metrics.prompt_tokens.labels(route).observe(count.longest)
        for place in exchange.unread:
            metrics.unread.labels(route, place.value).inc()
        if output:
            metrics.output_limits.labels(route, output.action).inc()
    if exchange.count_seconds is not None:
        metrics.count_seconds.labels(route).observe(exchange.count_seconds)
    if exchange.sent_at is not None:
        metrics.upstream_seconds.labels(route).observe(ended_at - exchange.sent_at)
        if not count and exchange.request.method == "POST":
            metrics.uncounted_posts.labels(route).inc()
    if exchange.hit_written_limit and exchange.written:
        note = "the answer stopped at the output limit that the proxy wrote"
        log("warning", "output_cut", id=exchange.id, max_tokens=exchange.written.tokens, note=note)
    failure = refusal.message if refusal and not refusal.blames_client else None
    log(
        "warning" if failure else "info",
        "request",
        partial(describe, exchange, ended_at - exchange.started),
        id=exchange.id,
        client=exchange.sender.name,
        method=exchange.request.method,
        route=route,
        status=exchange.status,
        verdict=outcome,
        code=refusal and refusal.code.value,
        prompt_tokens=count.longest if count else None,
        total_tokens=count.total if count else None,
        exact=False if count and not count.exact else None,
        unread=exchange.unread or None,
        billed_tokens=exchange.usage,
        max_tokens=output and output.tokens,
        limit=refusal and refusal.limit,
        client_left=exchange.client_left or None,
        reason=failure,
        ms=round((ended_at - exchange.started) * 1000, 1),
    )
