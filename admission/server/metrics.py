"""Prometheus metrics. Every label takes its values from a fixed set, never from a request.

The figures are plain numbers, made into metrics only when they are asked for. The library's own
counters take a lock for each step, and one thread does all the counting here.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from admission.backends.kinds import COUNTED_APIS
from admission.logs import dropped_lines

_TOKEN_BUCKETS = (64, 256, 1024, 4096, 8192, 16384, 32000, 65536, 131072)
_COUNT_BUCKETS = (0.0005, 0.002, 0.01, 0.05, 0.1, 0.25, 1, 5)
_UPSTREAM_BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300)


class Histogram:
    """One for each route."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = (*bounds, float("inf"))
        self._counts: dict[str, list[int]] = defaultdict(lambda: [0] * len(self._bounds))
        self._sums: dict[str, float] = defaultdict(float)

    def observe(self, route: str, value: float) -> None:
        self._counts[route][bisect_left(self._bounds, value)] += 1
        self._sums[route] += value

    def as_metric(self, name: str, text: str) -> Metric:
        metric = HistogramMetricFamily(f"admission_{name}", text, labels=["route"])
        for route, counts in self._counts.items():
            buckets = zip(map(floatToGoString, self._bounds), accumulate(counts), strict=True)
            metric.add_metric([route], list(buckets), self._sums[route])
        return metric


class Metrics(Collector):
    def __init__(self) -> None:
        # Each counter is keyed by the values of its labels.
        self.requests = Counter[tuple[str, ...]]()
        self.client_requests = Counter[tuple[str, ...]]()
        self.output_limits = Counter[tuple[str, ...]]()
        self.uncounted_posts = Counter[tuple[str, ...]]()
        # An alert on an increase misses a series that first appears at 1.
        self.mismatches = Counter[tuple[str, ...]]({(api.name,): 0 for api in COUNTED_APIS})
        self.prompt_tokens = Histogram(_TOKEN_BUCKETS)
        self.count_seconds = Histogram(_COUNT_BUCKETS)
        self.upstream_seconds = Histogram(_UPSTREAM_BUCKETS)
        self._gauges: list[tuple[str, str, Callable[[], float]]] = []
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        self._gauges.append((name, text, read))

    def collect(self) -> Iterator[Metric]:
        text = "Requests, by what became of them."
        yield _counter("requests", text, self.requests, "route", "verdict", "code")
        text = "Requests from each named client."
        yield _counter("client_requests", text, self.client_requests, "client", "verdict")
        text = "Output limits that the proxy set."
        yield _counter("output_limits", text, self.output_limits, "route", "action")
        text = "Replies billed otherwise than counted."
        yield _counter("count_mismatches", text, self.mismatches, "route")
        text = "POSTs forwarded with no count."
        yield _counter("uncounted_posts", text, self.uncounted_posts, "route")
        text = "Log lines lost because standard error was not being read."
        yield _counter("log_lines_dropped", text, Counter({(): dropped_lines()}))
        text = "The longest prompt of each counted request."
        yield self.prompt_tokens.as_metric("prompt_tokens", text)
        yield self.count_seconds.as_metric("count_seconds", "Time to parse, count and judge.")
        text = "Time from forwarding to the reply's end."
        yield self.upstream_seconds.as_metric("upstream_seconds", text)
        for name, text, read in self._gauges:
            yield GaugeMetricFamily(f"admission_{name}", text, value=float(read()))


def _counter(name: str, text: str, counts: Counter[tuple[str, ...]], *labels: str) -> Metric:
    metric = CounterMetricFamily(f"admission_{name}", text, labels=labels)
    for values, count in counts.items():
        metric.add_metric(values, count)
    return metric
