"""The one HTTP client, set up to add nothing, hide nothing and never resend a POST by itself."""

import asyncio
import ipaddress
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import aiohttp
from pydantic import SecretStr
from yarl import URL

from admission.core.errors import Code, Refusal
from admission.core.jsonbody import JsonObject, object_or_empty
from admission.runtime.logs import log

# aiohttp's own bounds, 8,190 bytes and 128 fields, refuse large tokens.
MAX_HEADER_BYTES = 65536
MAX_HEADERS = 256

# vLLM closes an idle connection after 5 s, and a POST sent into that close cannot be repeated.
_IDLE_SECONDS = 2
_CONNECT_SECONDS = 10
# The reply to a call may have this many bytes, and this many for each that was sent.
_REPLY_BYTES, _REPLY_RATIO = 16 << 20, 24


@dataclass(frozen=True)
class Answer:
    status: int
    # Empty unless the reply was a JSON object.
    body: JsonObject
    headers: Mapping[str, str]

    @property
    def complaint(self) -> str:
        """What an error reply says, in any of the shapes that the servers give one."""
        error = self.body.get("error") or self.body.get("message")
        return str(error.get("message") if isinstance(error, dict) else error or "")


class Client:
    def __init__(self) -> None:
        # When each origin last sent anything, by the monotonic clock.
        self.heard: dict[str, float] = {}
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )

    def configure(self, timeout: float, api_key: SecretStr | None) -> None:
        self.timeout = timeout
        key = api_key and api_key.get_secret_value()
        self.credentials = {"Authorization": f"Bearer {key}"} if key else {}

    async def call(
        self,
        origin: str,
        path: str,
        payload: bytes | None = None,
        *,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Answer:
        """Make a call of the proxy's own. With a payload, it is a POST of JSON."""
        url, sent = origin + path, {**(headers or {}), **self.credentials}
        if payload is not None:
            method, sent["Content-Type"] = "POST", "application/json"
        patience, started = min(timeout or self.timeout, self.timeout), time.monotonic()
        try:
            async with (
                asyncio.timeout(patience),
                self.session.request(
                    method,
                    url,
                    data=payload,
                    headers=sent,
                    allow_redirects=False,
                    auto_decompress=True,
                ) as reply,
            ):
                raw, most = bytearray(), _REPLY_BYTES + _REPLY_RATIO * len(payload or b"")
                async for piece in reply.content.iter_any():
                    raw += piece
                    if len(raw) > most:
                        raise Refusal(
                            Code.UPSTREAM_UNREACHABLE,
                            f"{origin} sent over {most} bytes in one reply",
                        )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise connection_failure(url, error, patience) from None
        self.heard[origin] = ended = time.monotonic()
        # A query may hold the client's text.
        shown, ms = url.partition("?")[0], round((ended - started) * 1000, 1)
        log("debug", "call", method=method, url=shown, status=reply.status, ms=ms)
        return Answer(reply.status, object_or_empty(bytes(raw)), reply.headers)

    async def insist(
        self, origin: str, path: str, payload: bytes | None = None, **options: Any
    ) -> Answer:
        """For a call whose answer is remembered. One error may be a gateway's, so it asks again."""
        if (answer := await self.call(origin, path, payload, **options)).status >= 400:
            answer = await self.call(origin, path, payload, **options)
        if answer.status in (408, 429):
            raise Refusal(Code.OVERLOADED, f"{origin} answered {answer.status}, so it is busy")
        return answer


def connection_failure(where: str, error: Exception, patience: float) -> Refusal:
    """Name a failure by its kind alone: aiohttp's messages quote URLs and what the server sent."""
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        why = f"cannot connect to {where}"
    elif isinstance(error, TimeoutError):
        return Refusal(Code.UPSTREAM_TIMEOUT, f"{where} was silent for {patience:g} s")
    else:
        why = f"{where} broke off or did not speak HTTP ({type(error).__name__})"
    return Refusal(Code.UPSTREAM_UNREACHABLE, why)


@cache
def is_loopback(origin: str) -> bool:
    host = URL(origin).host or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
