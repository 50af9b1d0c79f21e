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
    def __init__(self, upstream: str, passed: Iterable[str], *, strict: bool) -> None:
        self._upstream = upstream
        self._passed = {unquote(path).rstrip("/") for path in passed}
        self._strict = strict

    def resolve(self, state: State, method: str, raw_path: str, has_body: bool) -> Route:
        server, is_post = state.server, method == "POST"
        row = _posted(server, raw_path) if is_post else _other(server, method, raw_path, has_body)
        is_closed = isinstance(row, Closed) or (
            self._strict and method not in _SAFE and isinstance(row, Pass)
        )
        is_passed = (is_post or is_closed) and unquote(raw_path).rstrip("/") in self._passed
        api, origin = row.api, self._origin(server, row, is_passed)
        endpoint = row if isinstance(row, Endpoint) else None
        barrier = None if isinstance(origin, str) else origin
        if is_passed:
            api, endpoint = _renamed(api, "passed"), None
        elif (has_body or is_post) and not state.serves(api):
            barrier = not_ready(state.reason)
            origin = origin if isinstance(origin, str) else barrier
        elif is_closed and not barrier:
            barrier = not_guarded(raw_path, api.advice_if_closed)
            api = api if api is OTHER else _renamed(api, "unguarded")
        return Route(raw_path, api, server, origin, barrier, endpoint)

    def _origin(self, server: Server, row: Row, is_passed: bool) -> str | Refusal:
        if isinstance(row, Endpoint):
            return row.identity.origin
        if isinstance(row, Closed) and row.absent and not is_passed:
            return Refusal(Code.NOT_FOUND, row.absent)
        if row.api is OTHER and not is_passed:
            return self._upstream
        return server.origin or not_ready("the model's server has not been found yet")


def _posted(server: Server, raw_path: str) -> Row:
    """Of the rows that match, the strictest wins, and then one for this very path."""
    path = normalised(raw_path)
    matching = (one for one in server.routes if one != "*" and matches(one, raw_path, path))
    found = [server.routes[one] for one in sorted(matching, key=raw_path.__ne__)]
    if strict := [row for kind in (Endpoint, Closed) for row in found if isinstance(row, kind)]:
        return strict[0]
    if foreign := known_api(raw_path) or known_closed(raw_path):
        return Closed(foreign)
    # A route is passed by its start only if it also starts so once its dots are resolved.
    for passed in found:
        if any(matches(one, path, path) for one in passed.api.paths):
            return passed
    if "/v1/responses/" in path and path.endswith("/cancel"):
        return _STORED_RESPONSE
    return server.routes.get("*", Closed(OTHER))


def _other(server: Server, method: str, raw_path: str, has_body: bool) -> Row:
    path = normalised(raw_path)
    if method == "PUT":  # some servers run a prompt that is PUT, and only a POST is counted
        row = _posted(server, raw_path)
        return server.routes.get("*", Closed(row.api)) if isinstance(row, Endpoint) else row
    if "/v1/responses/" in path:
        return _STORED_RESPONSE
    unlisted = server.routes.get("*")
    return unlisted if has_body and isinstance(unlisted, Closed) else Pass(OTHER)


@cache
def _renamed(api: Api, name: str) -> Api:
    return replace(api, name=name, add_counts=None)
