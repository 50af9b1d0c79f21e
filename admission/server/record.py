"""The closing step of every request: its metrics and its line in the log."""

import time
from functools import partial

from admission.runtime.logs import Level, log
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics
from admission.server.terminal import describe


def record(exchange: Exchange, metrics: Metrics) -> None:
    """Note a request that has ended."""
    ended_at = time.perf_counter()
    _update_metrics(exchange, metrics, ended_at)
    if exchange.hit_written_limit and exchange.written:
        note = "the answer stopped at the output limit that the proxy wrote"
        log("warning", "output_cut", id=exchange.id, max_tokens=exchange.written.tokens, note=note)
    _log_request(exchange, ended_at - exchange.started)


def _update_metrics(exchange: Exchange, metrics: Metrics, ended_at: float) -> None:
    outcome, refusal = exchange.outcome()
    route, model = exchange.api.name, exchange.listed_model or ""
    metrics.requests.labels(route, model, outcome, refusal.code.value if refusal else "none").inc()
    if exchange.sender.name is not None:
        metrics.client_requests.labels(exchange.sender.name, outcome).inc()
    if exchange.count and outcome != "checked":
        metrics.prompt_tokens.labels(route, model).observe(exchange.count.longest)
        for place in exchange.unread:
            metrics.unread.labels(route, model, place.value).inc()
        if exchange.verdict and exchange.verdict.output:
            metrics.output_limits.labels(route, model, exchange.verdict.output.action).inc()
    if exchange.written:
        # An alert on an increase misses a series that first appears at 1, so this makes it at 0.
        output_cuts = metrics.output_cuts.labels(route, model)
        if exchange.hit_written_limit:
            output_cuts.inc()
    if exchange.count_seconds is not None:
        metrics.count_seconds.labels(route, model).observe(exchange.count_seconds)
    if exchange.sent_at is not None:
        metrics.upstream_seconds.labels(route, model).observe(ended_at - exchange.sent_at)
        if not exchange.count and exchange.request.method == "POST":
            metrics.uncounted_posts.labels(route).inc()


def _log_request(exchange: Exchange, seconds: float) -> None:
    outcome, refusal = exchange.outcome()
    fields: dict[str, object] = {
        "id": exchange.id,
        "client": exchange.sender.name,
        "address": exchange.address,
        "method": exchange.request.method,
        "route": exchange.api.name,
        "model": exchange.listed_model,  # any other name is the client's text
        "status": exchange.status,
        "verdict": outcome,
    }
    if refusal:
        fields["code"] = refusal.code.value
    if exchange.count:
        fields["prompt_tokens"] = exchange.count.longest
        fields["total_tokens"] = exchange.count.total
        if not exchange.count.exact:
            fields["exact"] = False
    if exchange.unread:
        fields["unread"] = exchange.unread
    fields["billed_tokens"] = exchange.usage
    if exchange.verdict and exchange.verdict.output:
        fields["max_tokens"] = exchange.verdict.output.tokens
    if refusal:
        fields["limit"] = refusal.limit
    if exchange.client_left:
        fields["client_left"] = True
    level: Level = "info"
    # The message for a client's mistake may quote the request, so it is left out.
    if refusal and not refusal.blames_client:
        level = "warning"
        fields["reason"] = refusal.for_the_log
    fields["ms"] = round(seconds * 1000, 1)
    log(level, "request", partial(describe, exchange, seconds), **fields)
