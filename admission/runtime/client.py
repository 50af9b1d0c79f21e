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
from admission.runtime import descriptors
from admission.runtime.logs import log
from admission.runtime.reply import Reply, check_ended_well

# aiohttp's own bounds, 8,190 bytes and 128 fields, refuse large tokens.
MAX_HEADER_BYTES = 65536
MAX_HEADERS = 256

# What a call raises when the server or the network fails.
FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)

# vLLM closes an idle connection after 5 s, and a POST sent into that close cannot be repeated.
_IDLE_SECONDS = 2
_CONNECT_SECONDS = 10
# The reply to a call may have this many bytes, and this many for each that was sent.
_REPLY_BYTES = 16 * 1024 * 1024
_REPLY_RATIO = 24
_LONGEST_REASON = 500


@dataclass(frozen=True)
class Answer:
    """A server's reply to a call of the proxy's own."""

    status: int
    # Empty unless the reply was a JSON object.
    body: JsonObject
    headers: Mapping[str, str]
    # The start of an error reply, as it came.
    opening: str = ""

    @property
    def summary(self) -> str:
        """Give the status, and the server's own reason for it. That may quote the call."""
        reason = self.complaint or self.body.get("detail") or self.opening
        reason = " ".join(str(reason).split())[:_LONGEST_REASON]
        return f"answered {self.status}: {reason}" if reason else f"answered {self.status}"

    @property
    def complaint(self) -> str:
        """What an error reply says, in any of the shapes that the servers give one."""
        error = self.body.get("error") or self.body.get("message")
        if isinstance(error, dict):
            return str(error.get("message"))
        return str(error or "")


class Client:
    """The connections to every server behind the proxy."""

    def __init__(self) -> None:
        # When each origin last sent anything, by the monotonic clock.
        self.heard: dict[str, float] = {}
        # For each URL of the proxy's own calls, when it was first asked since it last answered.
        self.unanswered_since: dict[str, float] = {}
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            response_class=Reply,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )

    def configure(self, timeout: float, api_key: SecretStr | None) -> None:
        self.timeout = timeout
        self.credentials: dict[str, str] = {}
        if api_key:
            self.credentials = {"Authorization": f"Bearer {api_key.get_secret_value()}"}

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
        url = origin + path
        all_headers = {**(headers or {}), **self.credentials}
        most_bytes = _REPLY_BYTES
        if payload is not None:
            method = "POST"
            all_headers["Content-Type"] = "application/json"
            most_bytes += _REPLY_RATIO * len(payload)
        patience = min(timeout or self.timeout, self.timeout)
        started = time.monotonic()
        without_query = url.partition("?")[0]  # a query may hold the client's text
        self.unanswered_since.setdefault(without_query, started)
        try:
            async with (
                asyncio.timeout(patience),
                self.session.request(
                    method,
                    url,
                    data=payload,
                    headers=all_headers,
                    allow_redirects=False,
                    auto_decompress=True,
                ) as reply,
            ):
                raw = await _read_at_most(most_bytes, reply, origin)
        except FAILURES as error:
            raise connection_failure(without_query, error, patience) from None
        ended = time.monotonic()
        self.heard[origin] = ended
        self.unanswered_since.pop(without_query, None)
        ms = round((ended - started) * 1000, 1)
        log("debug", "call", method=method, url=without_query, status=reply.status, ms=ms)
        body = object_or_empty(raw)
        opening = ""
        if reply.status >= 400 and not body:
            opening = raw[:_LONGEST_REASON].decode(errors="replace")
        return Answer(reply.status, body, reply.headers, opening)

    async def insist(
        self, origin: str, path: str, payload: bytes | None = None, **options: Any
    ) -> Answer:
        """Make a call whose answer is kept. One error may be a gateway's, so it asks again."""
        answer = await self.call(origin, path, payload, **options)
        if answer.status >= 400:
            answer = await self.call(origin, path, payload, **options)
        if answer.status in (408, 429):
            raise Refusal(Code.OVERLOADED, f"{origin} answered {answer.status}, so it is busy")
        return answer


async def _read_at_most(most_bytes: int, reply: aiohttp.ClientResponse, origin: str) -> bytes:
    raw = bytearray()
    async for piece in reply.content.iter_any():
        raw += piece
        if len(raw) > most_bytes:
            why = f"{origin} sent over {most_bytes} bytes in one reply"
            raise Refusal(Code.UPSTREAM_UNREACHABLE, why)
    check_ended_well(reply)
    return bytes(raw)


class FaultOnThisSide(Refusal):
    """A connection failed by no fault of the server's. The message says what to do."""


def connection_failure(where: str, error: Exception, patience: float) -> Refusal:
    """Name a failure by its kind alone: aiohttp's messages quote URLs and what the server sent."""
    if descriptors.have_run_out(error):
        return FaultOnThisSide(Code.OVERLOADED, descriptors.why_none_is_left())
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        flaw = getattr(error.certificate_error, "verify_message", "it is not valid")
        why = (
            f"the proxy does not trust the certificate of {where} ({flaw}); for a private "
            "authority, restart the proxy with SSL_CERT_FILE set to that authority's certificate"
        )
        return FaultOnThisSide(Code.UPSTREAM_UNREACHABLE, why)
    if isinstance(error, aiohttp.ClientConnectorSSLError):
        why = f"{where} does not speak TLS as the proxy does; check for https:// in its address"
        return FaultOnThisSide(Code.UPSTREAM_UNREACHABLE, why)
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
