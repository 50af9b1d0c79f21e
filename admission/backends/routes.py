"""Where a request goes, as far as its method and its path can say."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from admission.apis.common import OTHER, helper
from admission.apis.paths import matches, normalised
from admission.backends.kinds import known_api, known_closed
from admission.core.api import Api
from admission.core.endpoint import Endpoint
from admission.core.errors import Code, Refusal, not_guarded, not_ready
from admission.core.jsonbody import JsonObject, parse_object
from admission.core.server import Closed, Pass, Row, Server
from admission.core.states import State

_SAFE = ("GET", "HEAD", "OPTIONS")
_STORED_RESPONSE = helper("/v1/responses/{id}")


class Route(NamedTuple):
    """What is to be done with one request."""

    path: str
    api: Api
    server: Server
    # Where it is forwarded, or why it cannot be, even under --shadow.
    origin: str | Refusal
    # Why it is refused, whatever its body holds.
    barrier: Refusal | None = None
    # What counts it, if anything does.
    endpoint: Endpoint[Any] | None = None

    def parse(self, body: bytes, content_type: str) -> JsonObject:
        """Parse a body as the server will, as far as that is known."""
        if self.endpoint:
            return self.endpoint.parse(body, content_type)
        return parse_object(body)


class Router:
    """Looks a request up in a server's table, and applies --pass and --strict-routes."""

    def __init__(self, upstream: str, passed: Iterable[str], *, strict: bool) -> None:
        self._upstream = upstream
        self._passed = {_as_passed(path) for path in passed}
        self._strict = strict

    def resolve(self, state: State, method: str, raw_path: str, has_body: bool) -> Route:
        """Find a request's route."""
        server = state.server
        is_post = method == "POST"
        if is_post:
            row = _row_of_a_post(server, raw_path)
        else:
            row = _row_of_another_method(server, method, raw_path, has_body)
        is_shut_by_strictness = self._strict and method not in _SAFE and isinstance(row, Pass)
        is_closed = isinstance(row, Closed) or is_shut_by_strictness
        is_passed = (is_post or is_closed) and _as_passed(raw_path) in self._passed

        origin = self._origin(server, row, is_passed)
        route = Route(raw_path, row.api, server, origin)
        if isinstance(origin, Refusal):
            route = route._replace(barrier=origin)
        if is_passed:
            return route._replace(api=_renamed(row.api, "passed"))
        if isinstance(row, Endpoint):
            route = route._replace(endpoint=row)
        if (has_body or is_post) and not state.serves(row.api):
            barrier = not_ready(state.reason)
            if isinstance(origin, Refusal):
                route = route._replace(origin=barrier)
            return route._replace(barrier=barrier)
        if is_closed and route.barrier is None:
            api = row.api if row.api is OTHER else _renamed(row.api, "unguarded")
            return route._replace(api=api, barrier=_why_closed(server, row, raw_path))
        return route

    def _origin(self, server: Server, row: Row, is_passed: bool) -> str | Refusal:
        if isinstance(row, Endpoint):
            return row.identity.origin
        if isinstance(row, Closed) and row.absent and not is_passed:
            return Refusal(Code.NOT_FOUND, row.absent)
        if row.api is OTHER and not is_passed:
            return self._upstream
        return server.origin or not_ready("the model's server has not been found yet")


def _why_closed(server: Server, row: Row, raw_path: str) -> Refusal:
    if f"/v1{raw_path}" in server.endpoints:
        message = (
            f"{server.title} has this route at /v1{raw_path}. "
            "Add /v1 to the end of the client's base URL."
        )
        return Refusal(Code.ROUTE_NOT_GUARDED, message)
    return not_guarded(raw_path, row.api.advice_if_closed)


def _as_passed(path: str) -> str:
    """Give a path in the form in which it is compared with those of --pass."""
    return unquote(path).rstrip("/")


def _row_of_a_post(server: Server, raw_path: str) -> Row:
    """Of the rows that match, the strictest wins, and then one for this very path."""
    path = normalised(raw_path)
    patterns = [
        pattern for pattern in server.routes if pattern != "*" and matches(pattern, raw_path, path)
    ]
    patterns.sort(key=lambda pattern: pattern != raw_path)
    matching = [server.routes[pattern] for pattern in patterns]
    for strict_type in Endpoint, Closed:
        for row in matching:
            if isinstance(row, strict_type):
                return row
    # Some other kind of server runs a prompt here, so this one may too.
    if foreign_api := known_api(raw_path) or known_closed(raw_path):
        return Closed(foreign_api)
    # A route is passed by its start only if it also starts so once its dots are resolved.
    for row in matching:
        if any(matches(pattern, path, path) for pattern in row.api.paths):
            return row
    if "/v1/responses/" in path and path.endswith("/cancel"):
        return _STORED_RESPONSE
    return server.routes.get("*", Closed(OTHER))


def _row_of_another_method(server: Server, method: str, raw_path: str, has_body: bool) -> Row:
    unlisted = server.routes.get("*")
    if method == "PUT":
        row = _row_of_a_post(server, raw_path)
        if isinstance(row, Endpoint):
            # Some servers run a prompt that is PUT, and only a POST is counted.
            return unlisted or Closed(row.api)
        return row
    if "/v1/responses/" in normalised(raw_path):
        return _STORED_RESPONSE
    if has_body and isinstance(unlisted, Closed):
        return unlisted
    return Pass(OTHER)


@cache
def _renamed(api: Api, name: str) -> Api:
    """Give an API another name for the log and the metrics. Its errors keep their shape."""
    return replace(api, name=name, add_counts=None)
