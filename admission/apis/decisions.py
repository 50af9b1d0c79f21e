"""The two APIs for decisions, which the shim and vLLM both serve: /v1/systemone, and OpenAI's."""

import json
from dataclasses import replace

from admission.apis import envelopes
from admission.core.api import Api
from admission.core.count import Count
from admission.core.errors import Code, Refusal
from admission.core.jsonbody import JsonObject


def _envelope(refusal: Refusal, status: int, count: Count) -> JsonObject:
    if refusal.excess is None or refusal.code is not Code.CONTEXT_LENGTH_EXCEEDED or not count:
        detail = {"error_type": refusal.code.value, "message": refusal.message}
        return {"error": f"admission: {refusal.message}", "detail": detail}
    sizes = f"{count.longest} max-prompt / {count.total} total tokens"
    if refusal.excess.is_over_a_cap:
        # The shim's clients know a cap as the seat limit.
        reason = f"{sizes} against the {refusal.limit}-token seat limit"
    else:
        reason = f"{sizes}; {refusal.excess.detail}"
    return {
        "error": f"admission: {reason}; refused, not trimmed",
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
    advice_if_closed="Decisions are counted only on vLLM and on the decision shim. ",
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
