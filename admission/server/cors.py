"""Let a web page read the proxy's own replies exactly where the server would let it read its."""

from collections.abc import MutableMapping

from aiohttp import web
from cachetools import LRUCache, TTLCache
from multidict import CIMultiDictProxy

from admission.core.errors import Refusal
from admission.runtime.client import Client
from admission.server.headers import writable

# The headers with which a server lets a page read its replies.
Grants = dict[str, str]

_ALLOW_ORIGIN = "Access-Control-Allow-Origin"
_GRANTING_HEADERS = (_ALLOW_ORIGIN, "Access-Control-Allow-Credentials")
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
    """Asks the server what it grants a page, and remembers the answer."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # Both are by the server and the page's origin.
        self._fresh: MutableMapping[tuple[str, str], Grants] = TTLCache(
            _MOST_REMEMBERED, _FRESH_SECONDS
        )
        self._latest = LRUCache[tuple[str, str], Grants](_MOST_REMEMBERED)

    async def share(
        self, asked: CIMultiDictProxy[str], response: web.StreamResponse, server: str, path: str
    ) -> None:
        """Add the headers that let the page read a reply of the proxy's own, if it may."""
        response.headers["Vary"] = "Origin"
        page = writable(asked["Origin"])
        if len(page) > _LONGEST_ORIGIN:
            return
        grants = await self._grants(server, path, page)
        if _ALLOW_ORIGIN not in grants:
            return
        own_headers = [name for name in response.headers if name.startswith(("X-", "Retry-"))]
        response.headers.update(grants)
        response.headers["Access-Control-Expose-Headers"] = ", ".join(own_headers)

    async def _grants(self, server: str, path: str, page: str) -> Grants:
        key = server, page
        fresh = self._fresh.get(key)
        if fresh is not None:
            return fresh
        headers = {"Origin": page, "Access-Control-Request-Method": "POST"}
        try:
            answer = await self._client.call(
                server, path, method="OPTIONS", headers=headers, timeout=_ASK_SECONDS
            )
        except Refusal:
            return self._latest.get(key, {})  # while the server is down, its last word stands
        names = [name for name in _GRANTING_HEADERS if name in answer.headers]
        grants = {name: writable(answer.headers[name]) for name in names}
        self._fresh[key] = grants
        self._latest[key] = grants
        return grants
