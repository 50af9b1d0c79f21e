"""Every reason the proxy has for not passing a request on, and the status of each."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple, Self


class Code(StrEnum):
    """The value of X-Admission-Code. docs/refusals.md explains each."""

    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    MAX_TOKENS_TOO_LARGE = "max_tokens_too_large"
    MIN_TOKENS_TOO_LARGE = "min_tokens_too_large"
    TRUNCATION_REFUSED = "truncation_refused"
    LOGITS_PROCESSOR_NOT_ALLOWED = "logits_processor_not_allowed"
    UNCOUNTABLE = "uncountable"
    INVALID_REQUEST = "invalid_request"
    UNAUTHORIZED = "unauthorized"
    ADMIN_REQUIRED = "admin_required"
    ROUTE_NOT_GUARDED = "route_not_guarded"
    NOT_FOUND = "not_found"
    REQUEST_TIMEOUT = "request_timeout"
    BODY_TOO_LARGE = "body_too_large"
    INTERNAL_ERROR = "internal_error"
    COUNT_FAILED = "count_failed"
    COUNT_MISMATCH = "count_mismatch"
    UPSTREAM_UNREACHABLE = "upstream_unreachable"
    OVERLOADED = "overloaded"
    NOT_READY = "not_ready"
    UPSTREAM_TIMEOUT = "upstream_timeout"


_FIXED_STATUS = {
    Code.TRUNCATION_REFUSED: 422,
    Code.LOGITS_PROCESSOR_NOT_ALLOWED: 422,
    Code.UNCOUNTABLE: 422,
    Code.UNAUTHORIZED: 401,
    Code.ADMIN_REQUIRED: 403,
    Code.ROUTE_NOT_GUARDED: 403,
    Code.NOT_FOUND: 404,
    Code.REQUEST_TIMEOUT: 408,
    Code.BODY_TOO_LARGE: 413,
    Code.INTERNAL_ERROR: 500,
    Code.COUNT_FAILED: 502,
    Code.COUNT_MISMATCH: 502,
    Code.UPSTREAM_UNREACHABLE: 502,
    Code.OVERLOADED: 503,
    Code.NOT_READY: 503,
    Code.UPSTREAM_TIMEOUT: 504,
}
_THE_MODELS = "This model's"


class Excess(NamedTuple):
    """How far over a limit a request is (0 if that is unknown), and the same in words."""

    tokens: int
    detail: str
    # A sentence on what would make it fit.
    advice: str = ""
    # The limit is one that the operator set, and not the server's.
    is_over_a_cap: bool = False


class BadSetting(Exception):
    """The set-up cannot work. The command prints the message and exits 2."""


class Refusal(Exception):
    """An error of the proxy's own.

    The message of a client's mistake may quote the request, so it is never logged. Any other
    message is logged as `for_the_log`, which must not quote the request.
    """

    def __init__(
        self,
        code: Code,
        message: str,
        *,
        param: str | None = None,
        limit: int | None = None,
        excess: Excess | None = None,
        server_status: int | None = None,
        server_body: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.for_the_log = message
        self.param = param
        self.limit = limit
        self.excess = excess
        # How the server behind answered this mistake, or is known to.
        self.server_status = server_status
        self.server_body = server_body

    @property
    def blames_client(self) -> bool:
        return _FIXED_STATUS.get(self.code, 400) < 500

    @property
    def is_delay(self) -> bool:
        """The server was slow or busy, which says nothing of what it is."""
        return self.code in (Code.UPSTREAM_TIMEOUT, Code.OVERLOADED)

    @property
    def over(self) -> int | None:
        """How many tokens over a limit the request is, if that is known."""
        if self.excess and self.excess.tokens:
            return self.excess.tokens
        return None

    def in_the_clients_terms(self, names: Mapping[str, str] | None) -> Self:
        """Restate an error about a call of the proxy's own, with the client's names for fields."""
        if not names or self.code not in (Code.INVALID_REQUEST, Code.UNCOUNTABLE):
            return self
        error = (self.server_body or {}).get("error") or {}
        param = str(self.param or error.get("param") or "")
        top_field = re.split(r"[.\[]", param)[0]
        self.param = names.get(top_field, param) or None
        # Only a name in quotes or in a path is a field. The same word may be plain English.
        field = rf"(?<=[`'\".=])({'|'.join(names)})\b"
        self.message = re.sub(field, lambda found: names[found[1]], self.message)
        if self.server_body:
            self.server_body = {"error": {**error, "message": self.message, "param": self.param}}
        return self

    def add_advice(self, sentence: str) -> None:
        """Put a sentence after the message, and after the server's own if that is passed on."""
        self.message = f"{self.message} {sentence}"
        if self.server_body:
            self.server_body = {"error": {**self.server_body["error"], "message": self.message}}

    def in_full(self, message: str) -> Self:
        """Give the client a fuller message than the log gets, which may quote the request."""
        self.message = message
        return self

    def detached(self) -> Self:
        """Drop the traceback, which would hold the request's body until a garbage collection."""
        self.__context__ = None
        return self.with_traceback(None)

    def status(self, *, too_long: int, invalid: int) -> int:
        """The HTTP status, given the two that depend on the settings and on the route."""
        if self.code is Code.INVALID_REQUEST:
            return self.server_status or invalid
        return _FIXED_STATUS.get(self.code, too_long)


def invalid(message: str, param: str | None = None) -> Refusal:
    """Make the refusal for a client's mistake in the field `param`."""
    return Refusal(Code.INVALID_REQUEST, message, param=param)


def uncountable(param: str, why: str) -> Refusal:
    return Refusal(Code.UNCOUNTABLE, f"`{param}` cannot be counted: {why}.", param=param)


def unknown_item(kind: object) -> Refusal:
    """Make the refusal for an item in the `input` of a Responses request, given its type."""
    return uncountable("input", f"items of type {str(kind)[:50]!r} have no known rendering")


def not_guarded(path: str, why: str = "") -> Refusal:
    """Make the refusal for a closed route. `why` is a sentence with a space after it."""
    return Refusal(
        Code.ROUTE_NOT_GUARDED,
        "The proxy does not count what is sent to this route, so the server could trim it "
        f"unseen. {why}To forward it all the same, start the proxy with --pass {path[:200]}",
    )


def count_failed(why: str) -> Refusal:
    return Refusal(Code.COUNT_FAILED, f"could not count the prompt: {why}")


def count_mismatch(counted: int, usage: int) -> Refusal:
    return Refusal(
        Code.COUNT_MISMATCH,
        f"the server reported {usage} tokens for a request counted at {counted}, "
        "so it may not have read all of it; its answer is withheld (--on-count-mismatch)",
    )


def not_ready(why: str) -> Refusal:
    return Refusal(Code.NOT_READY, why)


def overflow_message(limit: int, detail: str, whose: str = _THE_MODELS) -> str:
    """Word an overflow with the phrases on which clients shorten their history.

    LiteLLM, LangChain and the coding agents each match a different one, and none allows a
    separator in the number. No other message may use them.
    """
    return (
        f"{whose} maximum context length is {limit} tokens, and the prompt is too long: "
        f"{detail}, so it exceeds the context window. "
        "Please reduce the length of the input."
    )


def overflow(limit: int, excess: Excess, param: str | None, whose: str = _THE_MODELS) -> Refusal:
    """Make the refusal for length. `whose` opens its message, and says whose limit it is."""
    return Refusal(
        Code.CONTEXT_LENGTH_EXCEEDED,
        f"{overflow_message(limit, excess.detail, whose)} {excess.advice}".rstrip(),
        param=param,
        limit=limit,
        excess=excess,
    )
