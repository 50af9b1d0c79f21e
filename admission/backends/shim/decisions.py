"""Read a request to the shim, with the shim's own code."""

from collections.abc import Callable
from dataclasses import replace

from admission.apis.decisionbody import lost_in_parsing
from admission.apis.decisiontexts import MarkedDecision
from admission.apis.images import is_data_uri
from admission.backends.shim.boxes import box_prompts
from admission.backends.shim.rendering import Decision, Shim
from admission.core.errors import Code, Refusal, invalid
from admission.core.inputs import check_prompt_count
from admission.core.job import Job
from admission.core.jsonbody import JsonObject, leaves
from admission.core.unread import Unread

# Restates a body as one for /v1/systemone.
Restate = Callable[[JsonObject], JsonObject]
_MARKER_CHARS = 16


def read(shim: Shim, body: JsonObject) -> Job[Decision]:
    """Read a request to /v1/systemone."""
    _check_shape(body)
    bound = shim.with_assets_bound(body)
    decision = decision_of(shim, bound)
    if "assets" in body and "assets" not in bound:
        bound = bound | {"assets": _images_in(body["assets"])}  # one that nothing names is lost
    unread = lost_in_parsing(body) + _unread(shim, decision, bound, dict)
    return _job(shim, decision, unread)


def read_openai(shim: Shim, body: JsonObject) -> Job[Decision]:
    """Read a request to /v1/decisions, which the shim maps onto /v1/systemone."""
    if isinstance(body.get("questions"), list):
        check_prompt_count(len(body["questions"]), "questions")
    restated = shim.from_openai(body)
    _check_shape(restated)
    decision = decision_of(shim, restated)
    unread = lost_in_parsing(body) + _unread(shim, decision, body, shim.from_openai)
    return _job(shim, decision, unread)


def decision_of(shim: Shim, body: JsonObject) -> Decision:
    """Take the images out of a request, render its record, and make the prompts of its boxes."""
    state, images = shim.extract_images(body)
    questions = {}
    boxes = {}
    for name, question in body["questions"].items():
        if question.get("type") == "box" and shim.answers_boxes:
            boxes[name] = question
        else:
            questions[name] = question
    decision = Decision(shim.record_of(state), questions, tuple(images))
    if boxes:
        decision = replace(decision, box_prompts=box_prompts(shim, boxes, state, images))
    return decision


def _check_shape(body: JsonObject) -> None:
    questions = body.get("questions")
    if "state" not in body or not isinstance(questions, dict):
        raise invalid("The request needs a `state`, and `questions` as an object keyed by id.")
    if not questions:
        message = "`questions` is empty."
        raise Refusal(Code.INVALID_REQUEST, message, param="questions", server_status=400)
    check_prompt_count(len(questions), "questions")
    if not all(isinstance(question, dict) for question in questions.values()):
        raise invalid("Each entry of `questions` must be an object.", "questions")


def _images_in(assets: object) -> object:
    """Keep only the inline images of each asset. Its other values describe the image."""
    if not isinstance(assets, dict):
        return None
    return {
        name: [leaf for leaf in leaves(asset) if isinstance(leaf, str) and is_data_uri(leaf)]
        for name, asset in assets.items()
    }


def _unread(shim: Shim, decision: Decision, body: JsonObject, restate: Restate) -> list[Unread]:
    """Find what the shim would leave out of a decision, by having it render a marked copy."""
    has_no_image = not decision.images and "image" not in decision.record
    if has_no_image and decision.questions and "state" in body:
        # The shim takes a state apart only to find images, so this one is read as a single text.
        body = body | {"state": decision.record}
    marked = MarkedDecision(body, decision.images)
    copy = decision_of(shim, restate(marked.body))

    texts = [prompt.text for prompt in copy.box_prompts]
    images = {prompt.image for prompt in copy.box_prompts}
    if copy.questions:
        fan = shim.prompts(copy)
        # The prompts may part in the middle of a marker.
        texts += [fan.head, *(fan.head[-_MARKER_CHARS:] + tail for tail in fan.tails)]
        images.update(copy.images)
    return marked.unread("\n".join(texts), images)


def _job(shim: Shim, decision: Decision, unread: list[Unread]) -> Job[Decision]:
    return Job(
        [replace(decision, unread=tuple(unread))],
        "input",
        model=shim.health.model,
        generates_one_token=True,
        total_cap_param="questions",
    )
