"""The handler of every request: the proxy's own routes, the guards, and the way to the rest."""

import asyncio

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from admission.client import Client
from admission.dialects.routes import OTHER, Route
from admission.errors import Code, Refusal, invalid, not_ready
from admission.gate import Verdict
from admission.logs import log_crash
from admission.monitor import Monitor
from admission.server.auth import KeyCheck
from admission.server.body import read_body
from admission.server.capacity import Capacity, Seat
from admission.server.exchange import SERVER_NAME, Exchange, json_response
from admission.server.forward import Forwarder
from admission.server.metrics import Metrics
from admission.server.record import Recorder
from admission.server.status import describe_limits
from admission.startup import Setup

_READS = ("GET", "HEAD")
_PROBES = ("/healthz", "/readyz", "/metrics")
_CHECK = "/admission/check"
_LIMITS = Route(name="/admission/limits")
_VLLM_METRICS = Route(name="/upstream/metrics")
_OWN_ROUTES = {route.name: route for route in (_LIMITS, _VLLM_METRICS)}
_DRAINING = "the proxy is shutting down"


class App:
    def __init__(self, setup: Setup, client: Client, monitor: Monitor) -> None:
        self._setup = setup
        self._settings = settings = setup.settings
        self._monitor = monitor
        self._check_key = (
            KeyCheck(settings.api_key.get_secret_value()) if settings.api_key else None
        )
        self._metrics = Metrics()
        self._recorder = Recorder(self._metrics)
        self._forwarder = Forwarder(settings, client, monitor, self._metrics)
        self.capacity = Capacity(settings.max_inflight, settings.max_buffered_bytes)
        self.draining = False
        self._add_gauges()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        if path in _PROBES and request.method in _READS:
            return self._probe(path)
        exchange = Exchange.begin(request, self._route(request.method, path))
        try:
            response = await self._answer(exchange, path)
            exchange.status = response.status
        except asyncio.CancelledError:
            exchange.client_left = True
            raise
        finally:
            self._recorder.add(exchange)
        if self.draining:
            response.force_close()
        return response

    def _route(self, method: str, path: str) -> Route:
        if method in _READS and path in _OWN_ROUTES:
            return _OWN_ROUTES[path]
        return self._setup.router.match(method, _checked_path(method, path) or path)

    async def _answer(self, exchange: Exchange, path: str) -> web.StreamResponse:
        try:
            return await self._serve(exchange, path)
        except Refusal as refusal:
            return exchange.refuse(refusal, self._settings.refusal_status)
        except Exception as error:
            log_crash("request_crashed", error, id=exchange.id)
            crash = Refusal(Code.INTERNAL_ERROR, "The proxy failed; its log has the trace.")
            if exchange.status is not None:
                exchange.refusal = crash
                raise ConnectionResetError from None  # the reply has begun, and can only be cut
            return exchange.refuse(crash, self._settings.refusal_status)

    async def _serve(self, exchange: Exchange, path: str) -> web.StreamResponse:
        request = exchange.request
        is_probe = path == "/health" and request.method in _READS and not request.body_exists
        if self._check_key and not is_probe:
            self._check_key(request.headers)
        if exchange.route is _LIMITS:
            return exchange.reply(describe_limits(self._setup, self._monitor))
        if self.draining:
            raise not_ready(_DRAINING)
        if not path.startswith("/"):
            raise invalid("The request's target must be a path.")
        with Seat(self.capacity) as seat:
            if exchange.route is _VLLM_METRICS:
                return await self._forwarder.vllm_metrics(exchange)
            raw = await read_body(request, seat, self._settings.max_body_bytes)
            if checked := _checked_path(request.method, path):
                return await self._check(exchange, raw, checked)
            if path.startswith("/admission/"):
                raise Refusal(Code.NOT_FOUND, f"Use GET {_LIMITS.name} or POST {_CHECK}/<route>.")
            return await self._forwarder.forward(exchange, raw)

    async def _check(self, exchange: Exchange, raw: bytes, path: str) -> web.Response:
        if exchange.route is OTHER:
            raise Refusal(Code.NOT_FOUND, f"{path[:200]!r} is not a route that runs a prompt.")
        await self._forwarder.judge(exchange, raw, path)
        verdict = exchange.verdict or Verdict()
        if verdict.refusal and not verdict.refusal.blames_client:
            raise verdict.refusal
        return exchange.reply(verdict.summary())

    def _probe(self, path: str) -> web.Response:
        if path == "/metrics":
            headers = {"Server": SERVER_NAME, "Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            return web.Response(body=generate_latest(self._metrics.registry), headers=headers)
        if path == "/healthz":
            return json_response({"alive": True})
        if problem := self._problem():
            headers = {"Retry-After": "1", "X-Admission-Code": Code.NOT_READY.value}
            return json_response({"ready": False, "reason": problem}, 503, headers)
        return json_response({"ready": True})

    def _problem(self) -> str | None:
        return _DRAINING if self.draining else self._monitor.problem

    def _add_gauges(self) -> None:
        gauge, monitor = self._metrics.gauge, self._monitor
        gauge("ready", "1 while /readyz answers 200.", lambda: self._problem() is None)
        gauge("requests_in_progress", "Requests being served.", lambda: self.capacity.requests)
        gauge("buffered_bytes", "Request bodies held in memory.", lambda: self.capacity.bytes)
        gauge(
            "local_tokenizer_disagreed",
            "1 once --tokenizer has differed from the server, and is out of use.",
            lambda: bool(monitor.gate and monitor.gate.counter.disagreement),
        )


def _checked_path(method: str, path: str) -> str | None:
    """The route that a request to /admission/check/<route> asks about."""
    return path.removeprefix(_CHECK) if method == "POST" and path.startswith(_CHECK + "/") else None
