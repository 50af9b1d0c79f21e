"""The shim's /v1/systemone, and OpenAI's /v1/decisions, which the shim maps onto it."""

import json
from dataclasses import replace

from admission.apis import envelopes
from admission.backends.shim.rendering import Decision, Shim
from admission.core.api import Api
from admission.core.count import Count
from admission.core.errors import Code, Refusal, invalid, uncountable
from admission.core.inputs import check_prompt_count
from admission.core.job import Job
from admission.core.jsonbody import JsonObject, check_structure, parse_object


def read_openai(shim: Shim, body: JsonObject) -> Job[Decision]:
    """Read a request to /v1/decisions."""
    if isinstance(body.get("questions"), list):
        check_prompt_count(len(body["questions"]), "questions")
    return _job(shim.from_openai(body), shim)


def read(shim: Shim, body: JsonObject) -> Job[Decision]:
    """Read a request to /v1/systemone."""
    if shim.file.has("bind_assets") and ("assets" in body or "_parts" in body):
        raise uncountable("assets", "the shim binds them later; send images in `images`")
    if body.get("assets"):
        raise uncountable("assets", "this release of the shim would leave them out")
    return _job(body, shim)


def parse(shim: Shim, raw: bytes, content_type: str) -> JsonObject:
    """Parse a body, which is JSON or a multipart form."""
    if not content_type.lower().startswith("multipart/form-data"):
        return parse_object(raw)
    if not shim.health.images:
        raise invalid("This shim reads no images, and so no multipart requests. Send JSON.")
    body = shim.parse_multipart(content_type, raw)
    check_structure(json.dumps(body).encode())
    if not shim.file.has("bind_assets"):
        # An older shim takes the request's files for images, and has no other use for the map.
        body.pop("assets", None)
    return body


def _job(body: JsonObject, shim: Shim) -> Job[Decision]:
    questions = body.get("questions")
    if "state" not in body or not isinstance(questions, dict):
        raise invalid("The request needs a `state`, and `questions` as an object keyed by id.")
    if not questions:
        message = "`questions` is empty."
        raise Refusal(Code.INVALID_REQUEST, message, param="questions", server_status=400)
    check_prompt_count(len(questions), "questions")
    if not all(isinstance(question, dict) for question in questions.values()):
        raise invalid("Each entry of `questions` must be an object.", "questions")
    if any(question.get("type") == "box" for question in questions.values()):
        raise uncountable("questions", "a box question runs prompts made from its own answers")
    decision = shim.decision(body)
    return Job(
        [decision],
        "input",
        model=shim.health.model,
        generates_one_token=True,
        total_cap_param="questions",
    )


def _envelope(refusal: Refusal, status: int, count: Count) -> JsonObject:
    if refusal.code is not Code.CONTEXT_LENGTH_EXCEEDED or not count:
        detail = {"error_type": refusal.code.value, "message": refusal.message}
        return {"error": f"admission: {refusal.message}", "detail": detail}
    line = (
        f"admission: {count.longest} max-prompt / {count.total} total tokens "
        f"against the {refusal.limit}-token seat limit; refused, not trimmed"
    )
    if refusal.excess and refusal.param != "questions":
        # The shim measures in its own way, so these numbers alone may mislead.
        apparent_excess = count.longest - (refusal.limit or 0)
        numbers_explain_it = 0 < apparent_excess <= refusal.excess.tokens
        if not numbers_explain_it:
            line += f" ({refusal.excess.detail})"
    return {
        "error": line,
        **_counts(count),
        "cap": refusal.limit,
        # TypeSafe's clients match this name.
        "detail": {"error_type": "max_tokens_exceeded", "message": refusal.message},
    }


def _add_counts(payload: bytes, count: Count) -> bytes:
    return json.dumps({**json.loads(payload), "_admission": _counts(count)}).encode()


def _counts(count: Count) -> JsonObject:
    return {"max_prompt_tokens": count.longest, "shim_accounted_total": count.total}


SYSTEM_ONE = Api(
    "/v1/systemone",
    _envelope,
    ("/v1/systemone*",),
    text_fields=("state", "questions", "images"),
    answer_keys=("answers",),
    add_counts=_add_counts,
    invalid_status=422,
    advice_if_closed="Decisions are counted with --shim. ",
    id_headers=("X-TypeSafe-Request-Id",),  # typesafe-sdk raises without it
    sample={"state": "Hi", "questions": {"polite": {"type": "noul"}}},
)
ALPHA = replace(SYSTEM_ONE, name="/api/alpha/decisions", patterns=("/api/alpha/decisions*",))
OPENAI_DECISIONS = replace(
    SYSTEM_ONE,
    name="/v1/decisions",
    envelope=envelopes.openai,
    patterns=("/v1/decisions*",),
    text_fields=("input", "questions"),
    add_counts=None,
    sample=None,
)
