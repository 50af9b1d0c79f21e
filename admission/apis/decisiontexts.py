"""Which parts of a decision are text or images, and which of them a rendering leaves out.

This is the method of skeleton.py, for a decision. A `MarkedDecision` is a copy of the request with
a marker in each text, and a tiny image in the position of each image. The copy is rendered by the
server's own code. Whatever does not come out would never reach the model:

    request    {"state": {"type": "image", "image": "data:...", "body": "It leaks."}, ...}
    copy       {"state": {"type": "image", "image": "data:<tiny>", "body": "zq1qz"}, ...}
    rendered   "record: [image 1] ...", with the tiny image

So `state.body` is unread. Ids, the model's name and the server's switches are not text.
"""

import difflib
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from admission.apis import images
from admission.apis.texts import Path, is_id, marker, markers_in, spelled, values_in
from admission.core.jsonbody import JsonObject
from admission.core.unread import Place, Unread

_STATE_FIELDS = ("state", "input")
# At the top of a request, these choose the model or say how it is run.
_SWITCHES = {
    "model",
    "effort",
    "attention_mode",
    "joint",
    "chat_template_kwargs",
    "cache_salt",
    "priority",
    "user",
    "metadata",
    "safety_identifier",
}
# In a question, these say what it is, or name its answer.
_QUESTION_SWITCHES = {"type", "name", "threshold", "noul_threshold"}
# A server reads these to find out what an object in the state is.
_STRUCTURE_KEYS = {"type", "role", "media_type", "detail"}
_ONE_WORD = re.compile(r"\S{0,64}")
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
_IMAGE_PART_KEYS = ("image", "image_url")

_REQUEST_KEYS = ("state", "questions", "images")
_QUESTION_KEYS = ("instructions", "criteria")
_YES_OR_NO_KEYS = ("true", "false")
UNREAD_FIELD_ADVICE = "Put it in the `state`, or in a question's `instructions`"
_ADVICE = {
    Place.STATE: "Give each image a key of its own, and ask a question that reads the state's text",
    Place.QUESTIONS: "Put it in the question's `instructions`, or in the `criteria` of its type",
    Place.IMAGES: "Send images in `images`, to a server that reads them, and one for each box",
    Place.OTHER: UNREAD_FIELD_ADVICE,
}
_WORDS_AFTER_AN_IMAGE = "The words after its image are decoded with it, so give them their own key"


class _Mark(NamedTuple):
    path: Path
    # A text's marker is its number. An image's is what stands in its position.
    marker: int | str


def is_text_field(path: Path) -> bool:
    """Whether the value at a path can hold anything that was written for the model."""
    match path:
        case (str(field), *_) if field in _SWITCHES or is_id(field):
            return False
        case ("questions", _, str(key), *_):
            return key not in _QUESTION_SWITCHES and not is_id(key)
    return True


def place_at(path: Path) -> Place:
    """Give the place of a text, by the field that holds it."""
    field = str(path[0])
    if field in _STATE_FIELDS:
        return Place.STATE
    if field == "questions":
        return Place.QUESTIONS
    return Place.IMAGES if "image" in field else Place.OTHER


def lost_text(path: Path, advice: str) -> Unread:
    """Describe a text of a decision that would never reach the model."""
    return Unread(place_at(path), spelled(path), is_loss=True, advice=advice)


def images_in_the_state(state: Any, path: Path) -> Iterator[Path]:
    """Find the data URIs in a state, for a server that would print them as text."""
    for inner_path, value in values_in(state, path):
        if isinstance(value, str) and images.is_data_uri(value):
            yield inner_path


class MarkedDecision:
    """A copy of a decision with markers in it, and where each one stands."""

    def __init__(self, body: JsonObject, images_found: Collection[str] = ()) -> None:
        """`images_found` are those that the server finds in the body, as data URIs or links."""
        self._original = body
        self._links = {image for image in images_found if images.is_link(image)}
        self._openings = {images.opening_of(image) for image in images_found}
        self._text_numbers: dict[object, int] = {}
        self._tiny_images: dict[str, str] = {}
        self._marks: list[_Mark] = []
        self._words_after_images: list[Path] = []
        self.body: JsonObject = self._copy(body, (), is_image_field=False)

    def unread(self, rendered: str, images_shown: Collection[str]) -> list[Unread]:
        """List what is missing from the copy's prompts, given their text and their images."""
        shown = {*markers_in(rendered), *images_shown}
        unread = [lost_text(path, _WORDS_AFTER_AN_IMAGE) for path in self._words_after_images]
        return unread + [self._as_unread(mark) for mark in self._marks if mark.marker not in shown]

    def _copy(self, value: Any, path: Path, is_image_field: bool) -> Any:
        if not is_text_field(path):
            return value
        if isinstance(value, dict):
            return dict(self._copy_fields(value, path, is_image_field))
        if isinstance(value, list):
            return [
                self._copy(item, (*path, index), is_image_field) for index, item in enumerate(value)
            ]
        if isinstance(value, str):
            return self._copy_string(value, path, is_image_field)
        # A number or a boolean is data in the state, and a switch anywhere else.
        if value is not None and path[0] == "state":
            return self._mark_text(repr(value), path)
        return value

    def _copy_fields(
        self, fields: JsonObject, path: Path, is_image_field: bool
    ) -> Iterator[tuple[str, Any]]:
        is_image_part = fields.get("type") in _IMAGE_PART_TYPES
        for key, value in fields.items():
            is_label = key in _STRUCTURE_KEYS or is_id(key)
            if is_label and _is_one_word(value):
                yield key, value
            else:
                holds_an_image = is_image_field or (is_image_part and key in _IMAGE_PART_KEYS)
                yield key, self._copy(value, (*path, key), holds_an_image)

    def _copy_string(self, text: str, path: Path, is_image_field: bool) -> str:
        if not text or text.isspace():
            return text
        if path[0] == "questions":
            # Its words stay, since a box question picks its image by a name in them.
            return f"{self._mark_text(text, path)} {text}"
        if images.is_link(text):
            link = text.strip()
            if is_image_field or link in self._links:
                self._marks.append(_Mark(path, link))
                return link
        elif images.is_data_uri(text):
            return self._mark_image(text, path)
        elif images.opening_of(text) in self._openings:
            return images.base64_of(self._mark_image(text, path))
        return self._mark_text(text, path)

    def _mark_text(self, text: str, path: Path) -> str:
        """Equal texts share a marker, since a text that is read anywhere is not lost."""
        number = self._text_numbers.setdefault(text, len(self._text_numbers))
        self._marks.append(_Mark(path, number))
        return marker(number)

    def _mark_image(self, image: str, path: Path) -> str:
        if images.has_words_after_it(image):
            self._words_after_images.append(path)
        tiny_image = images.tiny_image(len(self._tiny_images))
        tiny_image = self._tiny_images.setdefault(images.base64_of(image), tiny_image)
        self._marks.append(_Mark(path, tiny_image))
        return tiny_image

    def _as_unread(self, mark: _Mark) -> Unread:
        place = Place.IMAGES if isinstance(mark.marker, str) else place_at(mark.path)
        advice = _ADVICE[place]
        if meant := self._key_that_was_meant(mark.path):
            advice = f"Did you mean `{meant}`? {advice}"
        return Unread(place, spelled(mark.path), is_loss=True, advice=advice)

    def _key_that_was_meant(self, path: Path) -> str | None:
        """Guess at the right spelling of the key under which a text went unread."""
        match path:
            case ("questions", _, "criteria", str(key), *_):
                return _closest(key, _YES_OR_NO_KEYS)
            case ("questions", name, str(key), *_):
                meant = _closest(key, _QUESTION_KEYS)
                if meant is None and "instructions" not in self._original["questions"][name]:
                    return "instructions"
                return meant
            case (str(key), *_) if key not in _STATE_FIELDS:
                return _closest(key, [name for name in _REQUEST_KEYS if name not in self._original])
        return None


def _is_one_word(value: Any) -> bool:
    if isinstance(value, str):
        return _ONE_WORD.fullmatch(value) is not None
    return isinstance(value, int)


def _closest(key: str, known_keys: Collection[str]) -> str | None:
    if key in known_keys:
        return None
    matches = difflib.get_close_matches(key[:40].lower(), known_keys, n=1, cutoff=0.75)
    return matches[0] if matches else None
