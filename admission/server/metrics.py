"""Prometheus metrics. No label takes a value from a request, but from a fixed set or the server."""

from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from admission.backends.kinds import COUNTED_APIS
from admission.runtime import logs

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics(Collector):
    """The metrics of one proxy."""

    def __init__(self) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"admission_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, *buckets: float) -> Histogram:
            return Histogram(
                f"admission_{name}", text, ["route", "model"], registry=registry, buckets=buckets
            )

        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        registry.register(self)
        self.requests = counter(
            "requests", "Requests, by outcome.", "route", "model", "verdict", "code"
        )
        # It has the clients' names, so it is kept apart, for callers that have a key.
        self._private_registry = CollectorRegistry()
        self.client_requests = Counter(
            "admission_client_requests",
            "By named client.",
            ["client", "verdict"],
            registry=self._private_registry,
        )
        self.output_limits = counter(
            "output_limits", "Output limits written.", "route", "model", "action"
        )
        self.output_cuts = counter(
            "output_cuts", "Answers that stopped at the proxy's limit.", "route", "model"
        )
        self.uncounted_posts = counter("uncounted_posts", "POSTs forwarded with no count.", "route")
        self.unread = counter(
            "unread", "Requests with text that goes unread.", "route", "model", "place"
        )
        self.mismatches = counter("count_mismatches", "Usage that differs from the count.", "route")
        for api in COUNTED_APIS:  # an alert on an increase misses a series that first appears at 1
            self.mismatches.labels(api.name)
        sizes = 64, 256, 1024, 4096, 8192, 16384, 32000, 65536, 131072
        self.prompt_tokens = histogram("prompt_tokens", "Each request's longest prompt.", *sizes)
        quick = 0.0005, 0.002, 0.01, 0.05, 0.1, 0.25, 1, 5
        slow = 0.01, 0.05, 0.25, 1, 5, 15, 60, 300
        self.count_seconds = histogram("count_seconds", "Time to parse, count and judge.", *quick)
        self.upstream_seconds = histogram("upstream_seconds", "Time to the reply's end.", *slow)

    def page(self, *, with_client_names: bool) -> bytes:
        """The body of GET /metrics."""
        page = generate_latest(self.registry)
        if with_client_names:
            page += generate_latest(self._private_registry)
        return page

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"admission_{name}", text, registry=self.registry).set_function(read)

    def collect(self) -> Iterator[Metric]:
        text = "Log lines lost because standard error was not being read."
        yield CounterMetricFamily("admission_log_lines_dropped", text, value=logs.sink.dropped)
