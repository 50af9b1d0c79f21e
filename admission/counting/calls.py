"""Calls to a server that are made in order to count, and whose fault it is when one fails."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeGuard, TypeVar

import aiometer

from admission.core.errors import Code, Refusal, count_failed
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject
from admission.runtime.client import Answer, Client

Item = TypeVar("Item")
Result = TypeVar("Result")

# The servers tokenize on a thread or two, so more calls at once would only queue there.
CALLS_AT_ONCE = 8


class TooLongToCount(Exception):
    """The server would not even count the prompt."""

    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class CountingCalls:
    """Calls one server on a caller's behalf."""

    def __init__(self, client: Client, origin: str) -> None:
        self._client = client
        self.origin = origin

    async def send(self, path: str, payload: bytes | None, caller: Caller) -> Answer:
        """Make a call, and give its answer whatever the status."""
        call = self._client.call if caller.is_client else self._client.insist
        # Counting changes nothing, so a connection that broke is worth a second try.
        for _ in range(2):
            try:
                return await call(self.origin, path, payload, headers=caller.headers)
            except Refusal as refusal:
                if refusal.is_delay:
                    raise
                why = refusal.message
        raise count_failed(why)

    async def ask(self, path: str, payload: bytes | None, caller: Caller) -> JsonObject:
        """Make a call, and give its body. Any status but 200 raises."""
        answer = await self.send(path, payload, caller)
        if answer.status != 200:
            raise self.blame(path, answer, caller)
        return answer.body

    def blame(self, path: str, answer: Answer, caller: Caller) -> Refusal:
        """Make the error for an answer: the client's mistake, or else the server's failure."""
        if answer.status == 403 and not answer.body and (advice := _advice_on_a_403(caller)):
            message = (
                f"The server turns away requests with this `Host` or `Origin` header. {advice}"
            )
            return Refusal(Code.INVALID_REQUEST, message, server_status=403)
        key_is_the_proxys = bool(self._client.credentials) or not caller.brings_key
        if answer.status in (401, 403) and key_is_the_proxys:
            return self.failed(path, f"answered {answer.status}; check --upstream-api-key")
        if not 400 <= answer.status < 500:
            refusal = self._servers_failure(path, answer.status, answer.summary)
            if not caller.is_client:
                return refusal
            # The server's reason may quote the prompt, so only the client is told it.
            brief = self._servers_failure(path, answer.status, f"answered {answer.status}")
            return brief.in_full(refusal.message)
        return Refusal(
            Code.INVALID_REQUEST,
            answer.complaint or f"Asked for a count, the server {answer.summary}",
            server_status=answer.status,
            server_body=answer.body if isinstance(answer.body.get("error"), dict) else None,
        )

    def _servers_failure(self, path: str, status: int, how: str) -> Refusal:
        if status == 503:
            return Refusal(Code.OVERLOADED, f"asked for a count, {self.origin} {how}")
        return self.failed(path, how)

    def failed(self, path: str, how: str) -> Refusal:
        """Make the error for a call that the server failed."""
        # A query may hold the client's text, and this message is logged.
        return count_failed(f"{self.origin}{path.partition('?')[0]} {how}")


def _advice_on_a_403(caller: Caller) -> str:
    """Ollama keeps web pages out by these two headers."""
    sentences = []
    if "Host" in caller.headers:
        sentences.append("To reach it by a public name, start the proxy with --api-key.")
    if "Origin" in caller.headers:
        sentences.append("To let a web page in, start Ollama with its address in OLLAMA_ORIGINS.")
    return " ".join(sentences)


async def map_bounded(
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
) -> list[Result]:
    """Await `work` on each item, a few at a time. The first failure ends them all."""
    if len(items) <= 1:  # most requests have one prompt, and need no tasks
        return [await work(item) for item in items]
    calls = [partial(work, item) for item in items]
    try:
        return await aiometer.run_all(calls, max_at_once=CALLS_AT_ONCE)
    except ExceptionGroup as failures:
        raise _first_of(failures) from None


def _first_of(failure: Exception) -> Exception:
    while isinstance(failure, ExceptionGroup):
        failure = failure.exceptions[0]
    return failure


def are_ids(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and set(map(type, value)) <= {int}
