"""The closing step of every request: its log line, its metrics, and its result in the ledger."""

import asyncio
import time

from admission import logs
from admission.errors import Refusal
from admission.model import Admit
from admission.server.bookkeeper import Bookkeeper
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics

# Under load, records are written this often: a batch costs far less than its lines one by one.
_BATCH_SECONDS = 0.02


class Recorder:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._ended: list[tuple[Exchange, float]] = []
        self.bookkeeper: Bookkeeper | None = None

    def add(self, exchange: Exchange, *, is_last: bool) -> None:
        """`is_last` says that no other request is in progress, so none is worth waiting for."""
        if self.bookkeeper and exchange.for_ledger and exchange.entry is None:
            self.bookkeeper.turned_away(exchange)
        self._ended.append((exchange, time.perf_counter()))
        if is_last:
            self.flush()
        elif len(self._ended) == 1:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)

    def flush(self) -> None:
        ended, self._ended, lines = self._ended, [], []
        if self.bookkeeper:
            self.bookkeeper.add_results([exchange for exchange, _ in ended if exchange.entry])
        for exchange, at in ended:
            outcome, refusal = exchange.outcome()
            self._measure(exchange, at, outcome, refusal)
            failure = refusal.message if refusal and not refusal.blames_client else None
            level: logs.Level = "warning" if failure else "info"
            if logs.is_logged(level):
                lines.append(
                    logs.line(level, "request", _fields(exchange, at, outcome, refusal, failure))
                )
        if lines:
            logs.write(lines)

    def _measure(
        self, exchange: Exchange, ended_at: float, outcome: str, refusal: Refusal | None
    ) -> None:
        metrics, route, verdict = self._metrics, exchange.api.name, exchange.verdict
        counted = verdict is not None and bool(verdict.count)
        metrics.requests[route, outcome, refusal.code.value if refusal else "none"] += 1
        if exchange.sender.name is not None:
            metrics.client_requests[exchange.sender.name, outcome] += 1
        if counted and outcome != "checked":
            metrics.prompt_tokens.observe(route, exchange.count.longest)
            if isinstance(verdict, Admit) and verdict.output:
                metrics.output_limits[route, verdict.output.action] += 1
        if exchange.count_seconds is not None:
            metrics.count_seconds.observe(route, exchange.count_seconds)
        if exchange.sent_at is not None:
            metrics.upstream_seconds.observe(route, ended_at - exchange.sent_at)
            if not counted and exchange.request.method == "POST":
                metrics.uncounted_posts[route,] += 1


def _fields(
    exchange: Exchange, ended_at: float, outcome: str, refusal: Refusal | None, failure: str | None
) -> dict[str, object]:
    fields: dict[str, object] = {"id": exchange.id}
    if exchange.sender.name is not None:
        fields["client"] = exchange.sender.name
    fields["method"], fields["route"] = exchange.request.method, exchange.api.name
    if exchange.status is not None:
        fields["status"] = exchange.status
    fields["verdict"] = outcome
    if refusal:
        fields["code"] = refusal.code.value
    _add_tokens(fields, exchange)
    if refusal and refusal.limit is not None:
        fields["limit"] = refusal.limit
    if exchange.client_left:
        fields["client_left"] = True
    if failure:
        fields["reason"] = failure
    fields["ms"] = round((ended_at - exchange.started) * 1000, 1)
    return fields


def _add_tokens(fields: dict[str, object], exchange: Exchange) -> None:
    verdict = exchange.verdict
    if verdict and (count := verdict.count):
        fields["prompt_tokens"], fields["total_tokens"] = count.longest, count.total
        if not count.exact:
            fields["exact"] = False
    if exchange.billed is not None:
        fields["billed_tokens"] = exchange.billed
    if isinstance(verdict, Admit) and verdict.output:
        fields["max_tokens"] = verdict.output.tokens
