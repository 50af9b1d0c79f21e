"""An error in the shape of each API, so that its clients show the message."""

from admission.core.count import Count
from admission.core.errors import Code, Refusal
from admission.core.jsonbody import JsonObject, encode

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def openai(refusal: Refusal, status: int, count: Count) -> JsonObject:
    """Make OpenAI's error. One that the server itself gave is passed on as it came."""
    error = {
        "message": refusal.message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": refusal.param,
        "code": refusal.code,
    }
    return refusal.server_body or {"error": error}


def anthropic(refusal: Refusal, status: int, count: Count) -> JsonObject:
    """Make Anthropic's error."""
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = refusal.message
    if refusal.code is Code.CONTEXT_LENGTH_EXCEEDED and count and refusal.limit and refusal.over:
        # Anthropic's clients drop as much history as the difference between these two numbers.
        size = count.longest
        most = refusal.limit if size > refusal.limit else size - refusal.over
        message = f"prompt is too long: {size} tokens > {most} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def plain(refusal: Refusal, status: int, count: Count) -> JsonObject:
    """Make Ollama's error."""
    return {"error": refusal.message}


def data_event(body: JsonObject) -> bytes:
    return b"data: %s\n\n" % encode(body)


def named_event(body: JsonObject) -> bytes:
    return b"event: error\n" + data_event(body)


def responses_event(body: JsonObject) -> bytes:
    """The API has the error's fields at the top, and OpenAI's SDK raises only on an `error`."""
    return named_event({**body["error"], "type": "error", "error": body["error"]})


def line_event(body: JsonObject) -> bytes:
    return encode(body) + b"\n"
