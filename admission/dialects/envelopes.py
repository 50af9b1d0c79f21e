"""An error in the shape of each API, so that its clients show the message."""

from collections.abc import Callable

from admission.errors import Code, Refusal
from admission.jsonbody import JsonObject
from admission.policy.limits import Count

Envelope = Callable[[Refusal, int, Count | None], JsonObject]

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def openai(refusal: Refusal, status: int, count: Count | None) -> JsonObject:
    error = {
        "message": refusal.message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": refusal.param,
        "code": refusal.code,
    }
    return refusal.server_body or {"error": error}


def anthropic(refusal: Refusal, status: int, count: Count | None) -> JsonObject:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.message}}


def system_one(refusal: Refusal, status: int, count: Count | None) -> JsonObject:
    if refusal.code is not Code.CONTEXT_LENGTH_EXCEEDED or count is None:
        detail = {"error_type": refusal.code.value, "message": refusal.message}
        return {"error": f"admission: {refusal.message}", "detail": detail}
    line = (
        f"admission: {count.longest} max-prompt / {count.total} total tokens "
        f"against the {refusal.limit}-token seat limit; refused, not trimmed"
    )
    # The shim measures in its own way, so these numbers alone may seem to fit.
    if refusal.excess and count.longest <= (refusal.limit or 0) and refusal.param != "questions":
        line += f" ({refusal.excess.detail})"
    return {
        "error": line,
        **system_one_counts(count),
        "cap": refusal.limit,
        # TypeSafe's clients match this name.
        "detail": {"error_type": "max_tokens_exceeded", "message": refusal.message},
    }


def system_one_counts(count: Count) -> JsonObject:
    return {"max_prompt_tokens": count.longest, "shim_accounted_total": count.total}
