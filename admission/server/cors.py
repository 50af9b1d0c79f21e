"""Let a web page read the proxy's own replies exactly where the server would let it read its."""

import time

from aiohttp import web
from multidict import CIMultiDictProxy

from admission.core.errors import Refusal
from admission.runtime.client import Client
from admission.server.headers import writable

_GRANTS = ("Access-Control-Allow-Origin", "Access-Control-Allow-Credentials")
_ASK_SECONDS = 2
_FRESH_SECONDS = 10
_MOST_REMEMBERED = 256
_LONGEST_ORIGIN = 300


def preflight_method(request: web.BaseRequest) -> str | None:
    """The method that a browser asks leave to use, if the request is such a preflight."""
    if request.method != "OPTIONS" or request.body_exists or "Origin" not in request.headers:
        return None
    return request.headers.get("Access-Control-Request-Method")


class Cors:
    def __init__(self, client: Client) -> None:
        self._client = client
        # What a server last granted a page's origin, and when.
        self._granted: dict[tuple[str, str], tuple[dict[str, str], float]] = {}

    async def share(
        self, asked: CIMultiDictProxy[str], response: web.StreamResponse, server: str, path: str
    ) -> None:
        page = writable(asked["Origin"])
        grants = await self._grants(server, path, page) if len(page) <= _LONGEST_ORIGIN else {}
        if _GRANTS[0] in grants:
            own = [name for name in response.headers if name.startswith(("X-", "Retry-"))]
            response.headers.update({**grants, "Access-Control-Expose-Headers": ", ".join(own)})
        response.headers["Vary"] = "Origin"

    async def _grants(self, server: str, path: str, page: str) -> dict[str, str]:
        grants, at = self._granted.get((server, page), ({}, -_FRESH_SECONDS))
        if time.monotonic() - at < _FRESH_SECONDS:
            return grants
        headers = {"Origin": page, "Access-Control-Request-Method": "POST"}
        try:
            answer = await self._client.call(
                server, path, method="OPTIONS", headers=headers, timeout=_ASK_SECONDS
            )
        except Refusal:
            return grants  # while the server is down, its last word stands
        grants = {
            name: writable(answer.headers[name]) for name in _GRANTS if name in answer.headers
        }
        if len(self._granted) >= _MOST_REMEMBERED:
            self._granted.clear()
        self._granted[server, page] = grants, time.monotonic()
        return grants
