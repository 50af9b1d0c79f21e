"""The shim's /v1/systemone, and OpenAI's /v1/decisions, which the shim maps onto it."""

import json

from admission.errors import Code, Refusal, invalid, uncountable
from admission.jsonbody import JsonObject, check_structure, parse_object
from admission.policy.inputs import check_prompt_count
from admission.vendor.shim import Decision, Shim


def read_system_one(raw: bytes, content_type: str, shim: Shim) -> Decision:
    body = _parse(raw, content_type, shim)
    if shim.file.has("bind_assets"):
        if "assets" in body or "_parts" in body:
            raise uncountable("assets", "the shim binds them later; send images in `images`")
    # An older shim takes a multipart request's files for images, and has no other use for the map.
    elif body.get("assets") and not _is_multipart(content_type):
        raise uncountable("assets", "this release of the shim would leave them out")
    return _decision(body, shim)


def read_openai(raw: bytes, content_type: str, shim: Shim) -> Decision:
    body = _parse(raw, content_type, shim)
    if isinstance(body.get("questions"), list):
        check_prompt_count(len(body["questions"]), "questions")
    return _decision(shim.from_openai(body), shim)


def _is_multipart(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


def _parse(raw: bytes, content_type: str, shim: Shim) -> JsonObject:
    if not _is_multipart(content_type):
        return parse_object(raw)
    if not shim.health.images:
        raise invalid("This shim reads no images, and so no multipart requests. Send JSON.")
    body = shim.parse_multipart(content_type, raw)
    check_structure(json.dumps(body).encode())
    return body


def _decision(body: JsonObject, shim: Shim) -> Decision:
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
    return shim.decision(body)
