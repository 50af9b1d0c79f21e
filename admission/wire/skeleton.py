"""A request's skeleton: the same structure, with a short marker in place of each distinct text.

A server that renders it shows which texts reach the prompt, however long they really are.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from admission.core.errors import invalid
from admission.core.job import Allowance
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import MAX_TEXTS
from admission.core.unread import Place, Unread
from admission.tokenizer.messages import BILLING_HEADER

# The keys and indexes that lead to a value.
Path = tuple[str | int, ...]

# Lower-case letters and digits come through any tokenizer, and suit the name of a tool.
_MARKER = re.compile(r"zq(\d{1,9})qz")
_BETWEEN_TOKENS = re.compile(r"[^a-z0-9]+")
_LONGEST_BILLING_HEADER = 300

# A client may send these to any API, in the belief that the model will read them.
_FIELDS = {
    **dict.fromkeys(("system", "instructions"), Place.SYSTEM),
    **dict.fromkeys(("tools", "functions"), Place.TOOLS),
    **{place.value: place for place in (Place.DOCUMENTS, Place.IMAGES, Place.SUFFIX)},
}
# They shape no prompt, and would make every request's skeleton a new one.
_SAMPLING = re.compile(
    r"(max|min)_\w*tokens|n|n_predict|temperature|top_[pk]|seed|stop\w*|stream\w*|\w+_penalty"
    r"|user|\w*metadata|\w+_id|prompt_cache_key|cache_salt|context|logit_bias"
)
# The same goes for these, but without them Ollama would load the model anew.
_LOADING = ("options", "keep_alive")

_ROLES = {
    **{
        place.value: place for place in (Place.SYSTEM, Place.DEVELOPER, Place.USER, Place.ASSISTANT)
    },
    **dict.fromkeys(("tool", "function", "ipython"), Place.TOOL_RESULTS),
}
# The place of an item or a part, by the first of these that its type matches.
_TYPES = [
    (re.compile(pattern), place)
    for pattern, place in (
        ("reasoning|thinking", Place.REASONING),
        ("image", Place.IMAGES),
        ("document|file|search_result$", Place.DOCUMENTS),
        ("_call$|tool_use|tools$|tool_(reference|addition|removal|search_output)", Place.TOOLS),
        ("_call_output$|tool_result", Place.TOOL_RESULTS),
    )
]
# The keys of a message or a text part that hold text, with its place if that is not the holder's.
_TEXT_KEYS = {
    **dict.fromkeys(("content", "text", "refusal", "output", "data"), None),
    **dict.fromkeys(("reasoning", "reasoning_content", "reasoning_details"), Place.REASONING),
    **dict.fromkeys(("tool_calls", "function_call", "tools"), Place.TOOLS),
    **dict.fromkeys(("name", "tool_name"), Place.NAME),
    "thinking": Place.REASONING,
    "images": Place.IMAGES,
}
_TEXT_TYPES = ("text", "input_text", "output_text")
# In any other object, each string is text unless its key is one of these.
_STRUCTURE = {"role", "type", "status", "execution", "media_type", "detail", "format", "syntax"}
_STRUCTURE |= {"$ref", "$schema", "required", "pattern", "allowed_callers"}
_NOTES_ON_TOOLS = {"cache_control", "parsed_arguments"}
_NOTES = {"annotations", "citations", "logprobs", "uuid", *_NOTES_ON_TOOLS}
_ARGUMENTS = ("arguments", "input")


class Skeleton:
    def __init__(self, body: JsonObject, fields: Sequence[str], within: int | None = None) -> None:
        """`within` is the index of the one conversation that is left of a batch."""
        self._numbers: dict[str, int] = {}
        self._ids: dict[str, str] = {}
        self._pieces: list[tuple[int, Place, Path]] = []
        self._within = within
        made = {key: value for key, value in body.items() if not _SAMPLING.fullmatch(key)}
        for field in dict.fromkeys((*fields, *_FIELDS)):
            if given := made.get(field):
                # Each plain text in a list is a prompt of its own, so one stands for all.
                is_batch = isinstance(given, list) and not isinstance(given[0], dict)
                is_batch &= field in fields and field != "images" and "messages" not in body
                place = Place.INSTRUCTION if field == "instruction" else Place.USER
                kept = given[:1] if is_batch else given
                made[field] = self._walk(kept, _FIELDS.get(field, place), (field,))
        if isinstance(made.get("tool_choice"), dict):
            made["tool_choice"] = self._named_as_marked(made["tool_choice"])
        self.payload = encode(made)
        shape = {key: value for key, value in made.items() if key not in _LOADING}
        self.digest = hashlib.sha256(self.payload if shape == made else encode(shape)).digest()
        self.markers = len(self._numbers)
        self.places = {place for _, place, _ in self._pieces}
        # The bytes that it holds, and that rendering it will.
        self.weight = 8 * len(self.payload) + 200 * len(self._pieces)
        del self._numbers, self._ids  # they hold the texts

    def missing_from(self, rendered: str) -> bytes:
        """A flag for each marker. `rendered` may be tokens, with their own marks between them."""
        shown = set(map(int, _MARKER.findall(_BETWEEN_TOKENS.sub("", rendered.lower()))))
        return bytes(number not in shown for number in range(self.markers))

    def unread(self, missing: bytes) -> list[Unread]:
        lost = (piece for piece in self._pieces if missing[piece[0]])
        return [Unread(place, self._spelled(path)) for _, place, path in lost]

    def _walk(self, value: Any, place: Place, path: Path) -> Any:
        if isinstance(value, str):
            return self._text(value, place, path)
        if isinstance(value, dict):
            return self._object(value, place, path)
        if not isinstance(value, list):
            return value
        if value and isinstance(value[0], int):  # token ids
            return value[:1]
        return [self._walk(item, place, (*path, at)) for at, item in enumerate(value)]

    def _object(self, given: JsonObject, outer: Place, path: Path) -> JsonObject:
        place, is_plain = _classify(given, outer)
        is_tool = place is Place.TOOLS
        left_out = _NOTES_ON_TOOLS if is_tool else _NOTES
        made: JsonObject = {}
        for key, value in given.items():
            name = key.lower()  # Ollama takes a key in any case
            if name in left_out:
                continue
            kind = type(value)
            if kind is bool or (name in _STRUCTURE and kind is not dict):
                made[key] = value
            elif kind is str and (name == "id" or name.endswith("_id")):
                # Mistral takes only nine letters and digits.
                made[key] = self._ids.setdefault(value, str(len(self._ids)).zfill(9))
            elif name == "signature" or (is_plain and name not in _TEXT_KEYS):
                if kind is str:
                    made[key] = "x"
            elif is_tool and name in _ARGUMENTS and path[-1] != "properties":
                made[key] = self._arguments(value, (*path, key), is_json=name == "arguments")
            else:
                inner = (_TEXT_KEYS[name] if is_plain else None) or place
                made[key] = value and self._walk(value, inner, (*path, key))
        return made

    def _arguments(self, value: Any, path: Path, *, is_json: bool) -> Any:
        """They keep their form, since a server may read only an object."""
        is_encoded = is_json and isinstance(value, str)
        try:
            parsed = json.loads(value) if is_encoded else value
        except (ValueError, RecursionError):
            return self._mark(value, Place.TOOLS, path)
        if parsed:
            marker = self._mark(value if isinstance(value, str) else str(value), Place.TOOLS, path)
            parsed = {"a": marker} if isinstance(parsed, dict) else marker
        return json.dumps(parsed) if is_encoded else parsed

    def _text(self, text: str, place: Place, path: Path) -> str:
        """What a server or a template looks for inside a text is kept."""
        if text.startswith(BILLING_HEADER):
            line, newline, rest = text.partition("\n")
            long = self._mark(line, place, path) if len(line) > _LONGEST_BILLING_HEADER else ""
            return f"{BILLING_HEADER}: {long}{newline}{self._mark(rest, place, path)}"
        if place is Place.ASSISTANT and "</think>" in text:
            thought, end, said = text.rpartition("</think>")
            start = "<think>" * thought.lstrip().startswith("<think>")
            thought = self._mark(thought.replace(start, "", 1), Place.REASONING, path)
            return f"{start}{thought}{end}{self._mark(said, place, path)}"
        is_url = text.startswith("data:") and place is Place.IMAGES
        return "data:image/png;base64," * is_url + self._mark(text, place, path)

    def _mark(self, text: str, place: Place, path: Path) -> str:
        if not (said := text.strip()):
            return text[:1]
        if len(self._pieces) >= MAX_TEXTS:
            raise invalid(
                f"The request has more than {MAX_TEXTS} separate texts, which is the limit."
            )
        number = self._numbers.setdefault(said, len(self._numbers))
        self._pieces.append((number, place, path))
        return f"zq{number}qz"

    def _named_as_marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k == "type" else self._named_as_marked(v) for k, v in value.items()}
        is_marked = isinstance(value, str) and value in self._numbers
        return f"zq{self._numbers[value]}qz" if is_marked else value

    def _spelled(self, path: Path) -> str:
        field, *steps = path[:-1] if path[1:] and path[-1] in ("content", "text") else path
        if self._within is not None and steps[:1] == [0] and field in ("messages", "input"):
            steps[0] = self._within
        spelled = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in steps)
        return f"{field}{''.join(spelled)}"[:200]


def _classify(given: JsonObject, outer: Place) -> tuple[Place, bool]:
    """An object's place, and whether it is plain: a message, a text part or a tool's result.

    Those may carry any metadata, so only the keys that are known to hold text count in them.
    """
    if outer is Place.TOOLS:
        return outer, False
    named = {key.lower(): value for key, value in given.items()}
    role, kind = named.get("role"), named.get("type")
    place = _ROLES.get(role.lower(), Place.OTHER) if isinstance(role, str) else outer
    if kind in _TEXT_TYPES or (isinstance(role, str) and kind in (None, "message")):
        return place, True
    typed = _place_of_type(str(kind)[-50:])
    return typed or place, typed is Place.TOOL_RESULTS


@lru_cache(maxsize=64)
def _place_of_type(kind: str) -> Place | None:
    return next((place for pattern, place in _TYPES if pattern.search(kind)), None)


def skeletons(body: JsonObject, fields: Sequence[str], allowance: Allowance) -> Iterator[Skeleton]:
    """One for each conversation, so that those of one shape are rendered once."""
    for field in "messages", "input":
        match body.get(field):
            case [[dict(), *_], *_] as batch if field in fields:
                # What they share is looked for with the first.
                later = {
                    k: v for k, v in body.items() if not (k in _FIELDS or _SAMPLING.fullmatch(k))
                }
                for index, one in enumerate(batch):
                    rest = later if index else body
                    made = Skeleton(rest | {field: [one]}, fields, index)
                    allowance.spend(len(made.payload))
                    yield made
                return
    yield Skeleton(body, fields)


def with_media_as_text(messages: list[JsonObject]) -> list[JsonObject]:
    """For a skeleton's chat, whose images are markers. A server fails if it cannot place one."""

    def as_text(part: Any) -> Any:
        kind = part.get("type", "image_url") if isinstance(part, dict) else None
        is_media = isinstance(kind, str) and re.search("image|audio|video", kind) and kind in part
        return {"type": "text", "text": json.dumps(part[kind])} if is_media else part

    return [
        one | {"content": list(map(as_text, one["content"]))}
        if isinstance(one.get("content"), list)
        else one
        for one in messages
    ]
