"""Prometheus metrics. Every label takes its values from a fixed set, never from a request."""

from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from admission.backends.kinds import COUNTED_APIS
from admission.logs import dropped_lines

_TOKEN_BUCKETS = (64, 256, 1024, 4096, 8192, 16384, 32000, 65536, 131072)
_COUNT_BUCKETS = (0.0005, 0.002, 0.01, 0.05, 0.1, 0.25, 1, 5)
_UPSTREAM_BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300)


class _DroppedLines(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        text = "Log lines lost because standard error was not being read."
        yield CounterMetricFamily("admission_log_lines_dropped", text, value=dropped_lines())


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_DroppedLines())

        self.requests = self._counter(
            "requests", "Requests, by what became of them.", "route", "verdict", "code"
        )
        self.client_requests = self._counter(
            "client_requests", "Requests from each named client.", "client", "verdict"
        )
        self.output_limits = self._counter(
            "output_limits", "Output limits that the proxy set.", "route", "action"
        )
        self.mismatches = self._counter(
            "count_mismatches", "Replies billed otherwise than counted.", "route"
        )
        self.uncounted_posts = self._counter(
            "uncounted_posts", "POSTs forwarded with no count.", "route"
        )
        self.prompt_tokens = self._histogram(
            "prompt_tokens", "The longest prompt of each counted request.", _TOKEN_BUCKETS
        )
        self.count_seconds = self._histogram(
            "count_seconds", "Time to parse, count and judge.", _COUNT_BUCKETS
        )
        self.upstream_seconds = self._histogram(
            "upstream_seconds", "Time from forwarding to the reply's end.", _UPSTREAM_BUCKETS
        )
        # An alert on an increase misses a series that first appears at 1.
        for api in COUNTED_APIS:
            self.mismatches(api.name)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"admission_{name}", text, registry=self.registry).set_function(read)

    def _counter(self, name: str, text: str, *labels: str) -> Callable[..., Counter]:
        return cache(Counter(f"admission_{name}", text, labels, registry=self.registry).labels)

    def _histogram(
        self, name: str, text: str, buckets: tuple[float, ...]
    ) -> Callable[[str], Histogram]:
        made = Histogram(
            f"admission_{name}", text, ["route"], buckets=buckets, registry=self.registry
        )
        return cache(made.labels)
