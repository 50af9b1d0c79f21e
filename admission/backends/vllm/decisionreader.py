"""Read a request to one of vLLM's own routes for decisions."""

from dataclasses import dataclass
from typing import Any

from admission.apis.decisionbody import lost_in_parsing
from admission.apis.decisiontexts import images_in_the_state, is_text_field
from admission.apis.texts import spelled
from admission.core.errors import Code, Refusal
from admission.core.inputs import check_prompt_count
from admission.core.jsonbody import JsonObject, leaves
from admission.core.unread import Place, Unread

_MEDIA_FIELDS = ("images", "audio", "videos")
# These change with each request, and have no bearing on its prompts.
_PER_REQUEST_FIELDS = ("request_id", "safety_identifier")
_IMAGE_ADVICE = "vLLM writes the state out as text, so send the image in `images`"


@dataclass(frozen=True, slots=True)
class Decision:
    """A request, taken apart so that it can be sent again with another state."""

    state_field: str
    state: Any
    # An object keyed by id, or on OpenAI's route a list.
    questions: JsonObject | list[Any]
    media: JsonObject
    other_fields: JsonObject
    # What is known to be unread before vLLM is asked.
    unread: list[Unread]

    @property
    def fields_with_text(self) -> list[str]:
        """Name those of the other fields that hold words, which a model may or may not read."""
        return [
            name
            for name, value in self.other_fields.items()
            if is_text_field((name,)) and any(map(_is_text, leaves(value)))
        ]

    def each_question(self) -> dict[str, JsonObject | list[Any]]:
        """Give the value of `questions` that asks each one alone, under its path in the body."""
        if isinstance(self.questions, dict):
            return {spelled(("questions", key)): {key: q} for key, q in self.questions.items()}
        return {f"questions[{index}]": [q] for index, q in enumerate(self.questions)}


def read(body: JsonObject) -> Decision:
    """Read a request to /v1/systemone."""
    if "state" not in body or not isinstance(body.get("questions"), dict):
        raise _invalid("The request needs a `state`, and `questions` as an object keyed by id.")
    return _decision(body, "state", body["state"])


def read_openai(body: JsonObject) -> Decision:
    """Read a request to /v1/decisions, whose `input` is the state."""
    if "input" not in body or not isinstance(body.get("questions"), list):
        raise _invalid("The request needs an `input`, and `questions` as a list.")
    state = body["input"]
    if isinstance(state, list):
        state = "\n\n".join(map(_text_of_message, state))
    if not isinstance(state, str):
        raise _invalid("`input` must be a string, or a list of user messages.", "input")
    return _decision(body, "input", state)


def _decision(body: JsonObject, state_field: str, state: Any) -> Decision:
    questions = body["questions"]
    if not questions:
        raise _invalid("`questions` is empty.", "questions")
    check_prompt_count(len(questions), "questions")
    media = {name: body[name] for name in _MEDIA_FIELDS if body.get(name)}
    taken = (state_field, "questions", *media, *_PER_REQUEST_FIELDS)
    other_fields = {name: value for name, value in body.items() if name not in taken}
    images = [
        Unread(Place.IMAGES, spelled(path), is_loss=True, advice=_IMAGE_ADVICE)
        for path in images_in_the_state(state, (state_field,))
    ]
    unread = lost_in_parsing(body) + images
    return Decision(state_field, state, questions, media, other_fields, unread)


def _text_of_message(message: Any) -> str:
    match message:
        case {"role": "user", "content": str(text)}:
            return text
        case {"role": "user", "content": list(parts)}:
            return "\n".join(map(_text_of_part, parts))
    raise _invalid("Each entry of `input` must be a user message.", "input")


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": "input_text", "text": str(text)}:
            return text
    raise _invalid("On this route, vLLM takes only parts of the type `input_text`.", "input")


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, str) and bool(leaf.strip())


def _invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal(Code.INVALID_REQUEST, message, param=param, server_status=400)
