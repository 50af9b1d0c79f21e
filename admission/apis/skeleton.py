"""A request's skeleton: the same request, with a short marker in the position of each text.

A server or its chat template can leave a text out of the prompt. No count shows that, since the
count and the reported usage both leave the text out. So the skeleton is rendered, by the server
or by the template of --tokenizer:

    request    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", ...}]}
    skeleton   {"messages": [{"role": "system", "content": "zq0qz"}, {"role": "user", ...}]}
    rendered   "User: zq1qz Assistant:"

Marker 0 did not come out, so the system message is unread. Equal texts share a marker, since a
text that is read anywhere is not lost. Not every unread text is refused: `_Needs` says which are a
loss, and --allow-unread can accept those.

The method rests on a template choosing what to print by a request's structure, and not by its
words. So two requests with the same structure, and the same texts equal, have one skeleton, and
what was found for the first holds for the second.

This module makes skeletons and reads their renderings. It calls no server, and keeps no text.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from admission.apis.fields import FIELDS, are_several, is_sampling, places_of_texts
from admission.apis.texts import NAME_KEYS, Path, Text, TextWalk, marker, markers_in, spelled
from admission.core.errors import invalid
from admission.core.job import ExpansionLimit
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import MAX_TEXTS
from admission.core.unread import Place, Unread

_BETWEEN_TOKENS = re.compile(r"[^a-z0-9]+")

# Beside a batch of conversations, these hold texts that go with every one of them.
_SHARED_FIELDS = {name for name, field in FIELDS.items() if field.may_stray}
# These shape no prompt, but without them Ollama would load the model anew to render.
_LOADING_FIELDS = ("options", "keep_alive")
_MESSAGE_PLACES = (Place.SYSTEM, Place.DEVELOPER, Place.USER, Place.ASSISTANT, Place.TOOL_RESULTS)
# The search for descriptions in messages reads at most this many characters in all.
_MOST_CHARACTERS_SEARCHED = 256_000_000


class _Marked(NamedTuple):
    """Where one text stood."""

    number: int
    place: Place
    path: Path
    # Whether the user would lose anything if it went unread.
    is_needed: bool


@dataclass(frozen=True, slots=True)
class Skeleton:
    # The body that the server is asked to render.
    payload: bytes
    # It is the same for all skeletons that render alike.
    digest: bytes
    marker_count: int
    marked: Sequence[_Marked]
    # Which conversation of a batch it stands for.
    batch_index: int | None

    @property
    def places(self) -> set[Place]:
        return {marked.place for marked in self.marked}

    @property
    def weight(self) -> int:
        """The bytes of memory that it holds, and that rendering it will."""
        return 8 * len(self.payload) + 200 * len(self.marked)

    def missing_from(self, rendered: str) -> frozenset[int]:
        """Give the markers that did not come out. `rendered` may be a list of tokens, joined."""
        letters = _BETWEEN_TOKENS.sub("", rendered.lower())
        return frozenset(range(self.marker_count)) - markers_in(letters)

    def unread(self, missing: frozenset[int]) -> list[Unread]:
        """List the texts whose markers are missing."""
        return [
            Unread(marked.place, self._spelled(marked.path), marked.is_needed)
            for marked in self.marked
            if marked.number in missing
        ]

    def _spelled(self, path: Path) -> str:
        """Write the path of a message's text as that of the message, such as messages[2]."""
        field, *steps = path
        if steps and steps[-1] in ("content", "text"):
            steps.pop()
        if self.batch_index is not None and field in ("messages", "input") and steps:
            steps[0] = self.batch_index
        return spelled((field, *steps))


def skeletons(
    body: JsonObject, fields: Sequence[str], expansion_limit: ExpansionLimit
) -> Iterator[Skeleton]:
    """Make one skeleton for each conversation, so that those of one shape are rendered once."""
    batch_field = _batch_field(body, fields)
    if batch_field is None:
        yield _make_skeleton(body, fields, None)
        return
    # The texts that the conversations share are looked for with the first.
    without_shared = {
        key: value
        for key, value in body.items()
        if key not in _SHARED_FIELDS and not is_sampling(key)
    }
    for index, conversation in enumerate(body[batch_field]):
        rest = body if index == 0 else without_shared
        skeleton = _make_skeleton(rest | {batch_field: [conversation]}, fields, index)
        expansion_limit.spend(len(skeleton.payload))
        yield skeleton


def _batch_field(body: JsonObject, fields: Sequence[str]) -> str | None:
    """Give the field that holds a list of conversations, if one does."""
    for field in "messages", "input":
        match body.get(field):
            case [[dict(), *_], *_] if field in fields:
                return field
    return None


def _make_skeleton(body: JsonObject, fields: Sequence[str], batch_index: int | None) -> Skeleton:
    markers = _Markers()
    walk = TextWalk(markers.mark)
    copied = {key: value for key, value in body.items() if not is_sampling(key)}
    for field, place in places_of_texts(fields).items():
        value = copied.get(field)
        if not value:
            continue
        # A chat's documents, and a prompt's images, all go in one prompt.
        is_one_prompt = "messages" in body or field == "images"
        if field in fields and are_several(value) and not is_one_prompt:
            value = value[:1]  # all are rendered alike
        copied[field] = walk.copy(value, place, (field,))
    for field in "tool_choice", "function_call":
        if isinstance(copied.get(field), dict):
            copied[field] = markers.with_tool_names_marked(copied[field])

    payload = encode(copied)
    shape = {key: value for key, value in copied.items() if key not in _LOADING_FIELDS}
    shape_bytes = payload if len(shape) == len(copied) else encode(shape)
    needs = _Needs(body, [text for _, text in markers.texts])
    marked = [
        _Marked(number, text.place, text.path, needs.must_be_read(text))
        for number, text in markers.texts
    ]
    digest = hashlib.sha256(shape_bytes).digest()
    return Skeleton(payload, digest, markers.count, marked, batch_index)


class _Markers:
    """Hands out the markers of one skeleton."""

    def __init__(self) -> None:
        self._numbers: dict[str | tuple[Place, str], int] = {}
        # Each text that was marked, after its marker's number.
        self.texts: list[tuple[int, Text]] = []

    @property
    def count(self) -> int:
        return len(self._numbers)

    def mark(self, text: Text) -> str:
        words = text.words.strip()
        if not words:
            return text.words[:1]
        if len(self.texts) >= MAX_TEXTS:
            raise invalid(
                f"The request has more than {MAX_TEXTS} separate texts, which is the limit."
            )
        # A printed call does not show that its tool was printed, though the two share a name.
        is_name = text.path[-1] in NAME_KEYS
        key = (text.place, words) if is_name else words
        number = self._numbers.setdefault(key, len(self._numbers))
        self.texts.append((number, text))
        return marker(number)

    def with_tool_names_marked(self, choice: Any) -> Any:
        """Copy a `tool_choice`, which must still name a tool that the skeleton has."""
        if isinstance(choice, list):
            return [self.with_tool_names_marked(item) for item in choice]
        if not isinstance(choice, dict):
            return choice
        copied = {key: self.with_tool_names_marked(value) for key, value in choice.items()}
        name = choice.get("name")
        if isinstance(name, str) and (Place.TOOLS, name) in self._numbers:
            copied["name"] = marker(self._numbers[Place.TOOLS, name])
        return copied


class _Needs:
    """Decides which of a request's texts the model must read for the user to lose nothing."""

    def __init__(self, body: JsonObject, texts: list[Text]) -> None:
        choice = body.get("tool_choice", body.get("function_call"))
        choice_type = choice.get("type") if isinstance(choice, dict) else choice
        self._may_call_tools = choice_type != "none"
        self._names_by_role = defaultdict[str, set[str]](set)
        for text in texts:
            if text.role:
                self._names_by_role[text.role].add(text.words.strip())
        self._descriptions_in_messages = _descriptions_in_messages(texts)

    def must_be_read(self, text: Text) -> bool:
        if text.place is Place.REASONING:
            return False  # the model wrote it, and most templates drop it by design
        if text.place is Place.TOOLS:
            return self._may_call_tools and not text.is_deferred
        if text.place is Place.NAME:
            return len(self._names_by_role[text.role]) > 1
        if text.place is Place.SCHEMA:
            return text.words.strip() not in self._descriptions_in_messages
        return True


def _descriptions_in_messages(texts: list[Text]) -> set[str]:
    """Find the schema's descriptions that stand in a message too, plainly or in a pasted schema."""
    descriptions = dict.fromkeys(text.words.strip() for text in texts if text.place is Place.SCHEMA)
    if not descriptions:
        return set()
    messages = "\n".join(text.words for text in texts if text.place in _MESSAGE_PLACES)
    most_searched = _MOST_CHARACTERS_SEARCHED // (len(messages) + 1)
    found = set()
    for description in list(descriptions)[:most_searched]:
        spellings = {
            description,
            json.dumps(description)[1:-1],
            json.dumps(description, ensure_ascii=False)[1:-1],
            repr(description)[1:-1],
        }
        if any(spelling in messages for spelling in spellings):
            found.add(description)
    return found


def with_media_as_text(messages: list[JsonObject]) -> list[JsonObject]:
    """Turn a skeleton's images into text parts. They are markers, which no server could decode."""
    copied = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            message = message | {"content": [_media_as_text(part) for part in content]}
        copied.append(message)
    return copied


def without_media(messages: list[JsonObject]) -> list[JsonObject]:
    """Leave only the parts that have text, for a server that ignores the others."""
    copied = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            texts = [part for part in content if not isinstance(part, dict) or "text" in part]
            message = message | {"content": texts}
        copied.append(message)
    return copied


def _media_as_text(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    kind = part.get("type", "image_url")
    if isinstance(kind, str) and re.search("image|audio|video", kind) and kind in part:
        return {"type": "text", "text": json.dumps(part[kind])}
    return part
