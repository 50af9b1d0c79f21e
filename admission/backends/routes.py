"""Where a request goes. A path is matched as the server behind will match it, or more widely."""

import posixpath
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from admission.backends.base import OTHER, Backend
from admission.backends.kinds import known_api, known_closed
from admission.backends.watch import State
from admission.dialects import envelopes
from admission.errors import Refusal, not_guarded, not_ready
from admission.model import Api

_STORED_RESPONSE = Api(name="/v1/responses/{id}", envelope=envelopes.openai, runs_prompts=False)
_CLOSED_API = Api(name="unguarded", envelope=envelopes.openai)


class Route(NamedTuple):
    """What is to become of one request, as far as its method and its path can say."""

    path: str
    api: Api
    backend: Backend
    # Where it is forwarded, or why it cannot be, even under --shadow.
    origin: str | Refusal
    # Why it is refused, whatever its body holds.
    barrier: Refusal | None = None


class Router:
    def __init__(self, passed: Iterable[str] = (), *, strict: bool = False) -> None:
        self._passed = {unquote(path).rstrip("/") for path in passed}
        self._strict = strict

    def resolve(self, state: State, method: str, raw_path: str, has_body: bool) -> Route:
        backend = state.backend
        api, closed = backend.plainly_spelled.get(raw_path), False
        if method != "POST" or api is None or api.read is None:
            api, closed = self._match(backend, method, raw_path)
        may_pass = self._passed and (method == "POST" or closed)
        if may_pass and unquote(raw_path).rstrip("/") in self._passed:
            api = _renamed(api, "passed")
            origin = backend.destination(api, method, raw_path, has_body)
            return Route(
                raw_path, api, backend, origin, None if isinstance(origin, str) else origin
            )
        origin = backend.destination(api, method, raw_path, has_body)
        if (has_body or method == "POST") and not state.serves(api):
            barrier = not_ready(state.reason)
            return Route(
                raw_path, api, backend, origin if isinstance(origin, str) else barrier, barrier
            )
        if closed:
            barrier = not_guarded(raw_path, api.needs)
            return Route(raw_path, _renamed(api, "unguarded"), backend, origin, barrier)
        return Route(raw_path, api, backend, origin, None if isinstance(origin, str) else origin)

    def _match(self, backend: Backend, method: str, raw_path: str) -> tuple[Api, bool]:
        """The API, and whether it is closed."""
        path = normalised(raw_path)
        if method != "POST":
            # Some servers run a prompt that is PUT.
            if method == "PUT" and path.endswith(backend.closed):
                return _CLOSED_API, True
            return _STORED_RESPONSE if "/v1/responses/" in path else OTHER, False
        api = backend.match(raw_path, path)
        if api is not OTHER:
            return api, self._strict and api.read is None
        # What runs a prompt on any kind of server is closed on all the others.
        if foreign := known_api(raw_path, path):
            return foreign, True
        if path.endswith(backend.closed) or known_closed(path):
            return _CLOSED_API, True
        if "/v1/responses/" in path and path.endswith("/cancel"):
            return _STORED_RESPONSE, self._strict
        return OTHER, self._strict or not backend.forwards_others


def counted_somewhere(raw_path: str) -> bool:
    """Whether any kind of server has this path counted."""
    return known_api(raw_path, normalised(raw_path)) is not None


def normalised(raw_path: str) -> str:
    """Wider than any server, which would answer 404 to most of what this folds together."""
    return posixpath.normpath(unquote(raw_path).rstrip())


@cache
def _renamed(api: Api, name: str) -> Api:
    """The same API, with no count."""
    return replace(api, name=name, read=None, annotate=None)
