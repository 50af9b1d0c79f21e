"""The shim's /v1/systemone, and OpenAI's /v1/decisions, which the shim maps onto it."""

import json

from admission.backends.shim.rendering import Decision, Shim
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
