"""The handler of every request: the proxy's own routes, the guards, and the way to the rest."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from admission.apis.common import OTHER, helper
from admission.backends.kinds import changes_a_server
from admission.backends.routes import Route
from admission.config.certificate import Tls, load_certificate
from admission.config.settings import Settings
from admission.core.errors import BadSetting, Code, Refusal, invalid, not_ready
from admission.gate.gate import Gate
from admission.proof.datasets.finder import RecordSearch
from admission.runtime.logs import log_crash, set_level
from admission.server.auth import Keys
from admission.server.body import invite_body, read_body
from admission.server.bookkeeper import Bookkeeper
from admission.server.capacity import Body, Capacity, Reservation
from admission.server.cors import Cors, preflight_method
from admission.server.exchange import SERVER_NAME, Exchange, json_response
from admission.server.metrics import Metrics
from admission.server.pipeline import Pipeline
from admission.server.record import record
from admission.server.status import describe

_READS = ("GET", "HEAD")
_PROBES = ("/healthz", "/readyz", "/metrics")
_CHECK = "/admission/check"
_LIMITS = helper("/admission/limits").api
_UPSTREAM_METRICS = helper("/upstream/metrics").api
_OWN_APIS = {api.name: api for api in (_LIMITS, _UPSTREAM_METRICS)}
_DRAINING = "the proxy is shutting down"
_NO_WEBSOCKETS = (
    "The proxy opens no WebSocket, since it could not count the prompts in one. Switch WebSockets "
    "off in the client, so that it sends each request as a POST."
)


class Watcher(NamedTuple):
    """What `run` adds to the proxy, for the one command that it watches."""

    record_search: RecordSearch | None
    # It hears of each refusal of a request that may run a prompt, before that is sent.
    on_refusal: Callable[[Exchange, Refusal], None] | None


class App:
    """The running proxy. `handle` is called for each request."""

    def __init__(self, gate: Gate, watcher: Watcher | None = None) -> None:
        self.gate = gate
        self._watcher = watcher
        self._metrics = Metrics()
        record_search = watcher.record_search if watcher else None
        self.pipeline = Pipeline(gate, self._metrics, record_search)
        self._cors = Cors(gate.site.client)
        self.capacity = Capacity()
        certificate = load_certificate(self.settings)
        self.tls = Tls(certificate) if certificate else None
        # It takes no new request.
        self.draining = False
        # It is ending the requests that are still in progress.
        self.cutting = False
        self.configure(self.settings)
        self._add_gauges()

    @property
    def settings(self) -> Settings:
        return self.gate.policy.settings

    def configure(self, settings: Settings) -> None:
        """Put new settings in force. If they are bad, it raises and changes nothing."""
        before = self.settings
        pipeline = self.pipeline
        self.gate.configure(settings)
        try:
            if pipeline.bookkeeper:
                pipeline.bookkeeper.reopen(settings.ledger)
            elif settings.ledger:
                due = ["end", "command"] if self._watcher else []
                pipeline.bookkeeper = Bookkeeper(self.gate, settings.ledger, due)
        except BadSetting:
            self.gate.configure(before)
            raise
        self._keys = Keys(settings) if settings.requires_key else None
        self.capacity.max_requests = settings.max_inflight
        self.capacity.max_bytes = settings.max_buffered_bytes
        set_level(settings.log_level)

    async def close(self) -> None:
        if self.pipeline.bookkeeper:
            await self.pipeline.bookkeeper.close()

    def count_malformed(self) -> None:
        """Count a request that was no valid HTTP, and so never reached `handle`."""
        self._metrics.requests.labels(OTHER.name, "", "refused", Code.INVALID_REQUEST.value).inc()

    def reopen_ledger(self) -> None:
        if self.pipeline.bookkeeper:
            self.pipeline.bookkeeper.reopen()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer a request, and then enter it in the ledger, the metrics and the log."""
        path = request.rel_url.raw_path
        if path in _PROBES and request.method in _READS:
            return self._probe(request, path)
        route = self._route(request, path)
        exchange = Exchange.begin(request, route.api, is_shadowed=self.settings.shadow)
        bookkeeper = self.pipeline.bookkeeper
        exchange.is_for_ledger = bookkeeper is not None and _may_run_a_prompt(request, route)
        try:
            response = await self._answer(exchange, route, path)
            exchange.status = response.status
        except asyncio.CancelledError:
            if self.cutting:
                exchange.refusal = not_ready("the proxy stopped first (--drain-timeout)")
            else:
                exchange.client_left = True
            raise
        finally:
            if bookkeeper and exchange.is_for_ledger:
                bookkeeper.at_the_end(exchange)
            record(exchange, self._metrics)
        if self.draining:
            response.force_close()
        return response

    def _route(self, request: web.BaseRequest, path: str) -> Route:
        if method_to_come := preflight_method(request):
            # A browser's preflight goes to the server that the request itself would.
            route = self._gates_route(method_to_come, path, has_body=False)
            if isinstance(route.origin, str):
                return Route(path, OTHER, route.server, route.origin)
        route = self._gates_route(request.method, path, has_body=request.body_exists)
        if path in _OWN_APIS and request.method in _READS:
            return route._replace(api=_OWN_APIS[path])
        return route

    def _gates_route(self, method: str, path: str, *, has_body: bool) -> Route:
        return self.gate.route(method, _checked_path(method, path) or path, has_body=has_body)

    async def _answer(self, exchange: Exchange, route: Route, path: str) -> web.StreamResponse:
        """Serve a request, and turn any fault into an error in its API's shape."""
        refusal_status = self.settings.refusal_status
        try:
            response = await self._serve(exchange, route, path)
        except Refusal as refusal:
            if self._watcher and self._watcher.on_refusal and exchange.is_for_ledger:
                self._watcher.on_refusal(exchange, refusal)
            response = exchange.refuse(refusal, refusal_status)
        except Exception as error:
            log_crash("request_crashed", error, id=exchange.id)
            crash = Refusal(Code.INTERNAL_ERROR, "The proxy failed; its log has the trace.")
            if exchange.status is not None:
                exchange.refusal = crash
                raise ConnectionResetError from None  # the reply has begun, and can only be cut
            response = exchange.refuse(crash, refusal_status)
        is_own_reply = exchange.status is None
        if is_own_reply and "Origin" in exchange.request.headers and isinstance(route.origin, str):
            # The route's own name, since the client's path may hold anything.
            asked = route.api.name if route.endpoint else "/v1/models"
            await self._cors.share(exchange.request.headers, response, route.origin, asked)
        return response

    async def _serve(self, exchange: Exchange, route: Route, path: str) -> web.StreamResponse:
        """Check the key, read the body, and hand the request to the pipeline."""
        request = exchange.request
        if self._keys and not _needs_no_key(request, path):
            exchange.sender = self._keys.sender_of(request.headers)
        is_named_client = exchange.sender.name is not None
        if is_named_client and not route.endpoint and changes_a_server(request.method, path):
            exchange.sender.check_may_manage()
        if route.api is _LIMITS:
            return exchange.reply(describe(self.gate, exchange.sender.cap))
        if self.draining:
            raise not_ready(_DRAINING)
        _check_can_be_relayed(request, path)
        with Reservation(self.capacity) as reservation:
            if route.api is _UPSTREAM_METRICS:
                return await self.pipeline.fetch(exchange, route, "/metrics")
            if route.api.uploads and not path.startswith("/admission/"):
                await invite_body(request)
                return await self.pipeline.run(exchange, route, Body(b"", reservation), reservation)
            state = self.gate.watch.state
            body = await read_body(request, reservation, self.settings.max_body_bytes)
            if self.gate.watch.state is not state:  # a body can take long to come
                route = self._route(request, path)
                exchange.api = route.api
            if path.startswith("/admission/") and not preflight_method(request):
                return await self._check(exchange, route, body.content, reservation)
            return await self.pipeline.run(exchange, route, body, reservation)

    async def _check(
        self, exchange: Exchange, route: Route, body: bytes, reservation: Reservation
    ) -> web.Response:
        path = _checked_path(exchange.request.method, exchange.request.rel_url.raw_path)
        if path is None:
            raise Refusal(Code.NOT_FOUND, f"Use GET {_LIMITS.name} or POST {_CHECK}/<route>.")
        if route.api is OTHER:
            raise Refusal(Code.NOT_FOUND, f"{path[:200]!r} is not a route that runs a prompt.")
        verdict = await self.pipeline.check(exchange, route, body, reservation)
        if verdict.refusal and not verdict.refusal.blames_client:
            raise verdict.refusal
        return exchange.reply(verdict.summary())

    def _probe(self, request: web.BaseRequest, path: str) -> web.Response:
        if path == "/metrics":
            headers = {"Server": SERVER_NAME, "Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            is_trusted = not self._keys or self._keys.find_sender(request.headers) is not None
            page = self._metrics.page(with_client_names=is_trusted)
            return web.Response(body=page, headers=headers)
        if path == "/healthz":
            return json_response({"alive": True})
        if problem := self._problem():
            headers = {"Retry-After": "1", "X-Admission-Code": Code.NOT_READY.value}
            return json_response({"ready": False, "reason": problem}, 503, headers)
        return json_response({"ready": True})

    def _problem(self) -> str:
        """Say why the proxy is not ready. It is empty if it is."""
        if self.draining:
            return _DRAINING
        if self.gate.watch.problem:
            return self.gate.watch.problem
        if self.pipeline.bookkeeper:
            return self.pipeline.bookkeeper.problem()
        return ""

    def _add_gauges(self) -> None:
        def disagreed() -> bool:
            counter = self.gate.watch.state.server.counter
            return bool(counter and counter.disagreement)

        gauge = self._metrics.gauge
        gauge("ready", "1 while /readyz answers 200.", lambda: not self._problem())
        gauge("requests_in_progress", "Requests being served.", lambda: self.capacity.requests)
        gauge("buffered_bytes", "Memory held for requests.", lambda: self.capacity.bytes)
        gauge("local_tokenizer_disagreed", "1 once --tokenizer is out of use.", disagreed)


def _check_can_be_relayed(request: web.BaseRequest, path: str) -> None:
    if not path.startswith("/"):
        raise invalid("The request's target must be a path.")
    if request.headers.get("Upgrade", "").lower() == "websocket":
        raise Refusal(Code.ROUTE_NOT_GUARDED, _NO_WEBSOCKETS)


def _may_run_a_prompt(request: web.BaseRequest, route: Route) -> bool:
    is_own = request.rel_url.raw_path.startswith("/admission/")
    has_input = request.body_exists and (request.method == "POST" or route.api is not OTHER)
    return route.api.runs_prompts and has_input and not is_own


def _needs_no_key(request: web.BaseRequest, path: str) -> bool:
    """A health probe has none, and a browser sends none with a preflight."""
    is_probe = path == "/health" and request.method in _READS and not request.body_exists
    return is_probe or preflight_method(request) is not None


def _checked_path(method: str, path: str) -> str | None:
    """Give the route that a request to /admission/check/<route> asks about."""
    if method == "POST" and path.startswith(_CHECK + "/"):
        return path.removeprefix(_CHECK)
    return None
