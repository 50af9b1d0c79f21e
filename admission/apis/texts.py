"""Which parts of a request are text, and the place of each.

A *text* is a string that somebody wrote for the model to read. Roles, ids, types, titles, defaults
and sampling parameters are not text. A `TextWalk` copies a request and shows each text to a
visitor, whose result takes the text's position in the copy. The copy keeps what a server or a
template looks for, such as roles and the link between a call and its result, and nothing else.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from admission.core.errors import Refusal
from admission.core.jsonbody import JsonObject, parse_object
from admission.core.unread import Place

# The keys and indexes that lead to a value.
Path = tuple[str | int, ...]

# Claude Code opens its system prompt with this line, and vLLM strips it.
BILLING_HEADER = "x-anthropic-billing-header"
# A longer line than this is not Claude Code's own, so somebody wrote it for the model.
_LONGEST_BILLING_HEADER = 300

_PLACE_OF_ROLE = {
    "system": Place.SYSTEM,
    "developer": Place.DEVELOPER,
    "user": Place.USER,
    "assistant": Place.ASSISTANT,
    "tool": Place.TOOL_RESULTS,
    "function": Place.TOOL_RESULTS,
    "ipython": Place.TOOL_RESULTS,
}
# An item or a part has the place of the first pattern that its type matches.
_PLACE_OF_TYPE = (
    (re.compile("reasoning|thinking"), Place.REASONING),
    (re.compile("image"), Place.IMAGES),
    (re.compile("document|file|search_result$"), Place.DOCUMENTS),
    (re.compile("_call$|tool_use"), Place.TOOL_CALLS),
    (re.compile("tools$|tool_(reference|addition|removal|search_output)"), Place.TOOLS),
    (re.compile("_call_output$|tool_result"), Place.TOOL_RESULTS),
)
_TEXT_PART_TYPES = ("text", "input_text", "output_text")

# In a message, the text under these keys has the message's own place.
_CONTENT_KEYS = {"content", "text", "refusal", "output", "data"}
# The text under these has a place of its own.
_PLACE_OF_KEY = {
    "reasoning": Place.REASONING,
    "reasoning_content": Place.REASONING,
    "reasoning_details": Place.REASONING,
    "thinking": Place.REASONING,
    "tool_calls": Place.TOOL_CALLS,
    "function_call": Place.TOOL_CALLS,
    "tools": Place.TOOLS,
    "name": Place.NAME,
    "tool_name": Place.NAME,
    "images": Place.IMAGES,
}
# A server reads these to find out what an object is.
_STRUCTURE_KEYS = {"role", "type", "status", "execution", "media_type", "detail", "format", "phase"}
# Clients add these, and move some from turn to turn. No template prints them.
_NOTE_KEYS = {"annotations", "citations", "logprobs", "uuid", "cache_control", "parsed_arguments"}
# A service made these for its own later use.
_OPAQUE_KEYS = {"signature", "page_age", "caller"}
NAME_KEYS = ("name", "tool_name")

# In a JSON schema, these keywords hold sample data, in which a `description` describes nothing.
_DATA_KEYWORDS = {"default", "example", "examples", "const", "enum"}
# The keys under these keywords are names that the schema's author chose.
_NAMING_KEYWORDS = {"properties", "patternproperties", "$defs", "definitions"}
# A schema may be sent as a JSON string in a field of the request, or one level below.
_DEEPEST_ENCODED_SCHEMA = 2
# Stands for a string that is no text, and that a server may yet require.
_PLACEHOLDER = "x"
_MARKER = re.compile(r"zq(\d{1,9})qz")


class Text(NamedTuple):
    words: str
    place: Place
    path: Path
    # For a message's name, the role of that message.
    role: str = ""
    # It belongs to a tool that the client has asked not to be shown yet.
    is_deferred: bool = False


class TextWalk:
    """One walk over one request. `visit` gives what is to stand in a text's position."""

    def __init__(self, visit: Callable[[Text], str]) -> None:
        self._visit = visit
        self._short_ids: dict[str, str] = {}

    def copy(self, value: Any, place: Place, path: Path) -> Any:
        """Copy a value whose texts have `place`, unless a role or a type inside says otherwise."""
        if place is Place.TOOLS or place is Place.SCHEMA:
            return self._definition(value, place, path)
        if isinstance(value, str):
            return self._string(value, place, path)
        if isinstance(value, dict):
            return self._object(value, place, path)
        if not isinstance(value, list):
            return value
        if value and isinstance(value[0], int):
            return value[:1]  # one token id stands for all
        return [self.copy(item, place, (*path, index)) for index, item in enumerate(value)]

    def _object(self, original: JsonObject, outer_place: Place, path: Path) -> Any:
        place, role, is_message = _classify(original, outer_place)
        if place is Place.TOOLS:
            return self._definition(original, place, path)
        copied: JsonObject = {}
        for key, value in original.items():
            name = key.lower()  # Ollama takes a key in any case
            if name in _NOTE_KEYS:
                continue
            if isinstance(value, bool) or (name in _STRUCTURE_KEYS and not isinstance(value, dict)):
                copied[key] = value
            elif isinstance(value, str) and is_id(name):
                copied[key] = self._short_id(value)
            elif not _holds_text(name, place, is_message) or _is_for_a_service(original, name):
                if isinstance(value, str):
                    copied[key] = _PLACEHOLDER
            elif is_message:
                copied[key] = self._message_field(value, name, place, role, (*path, key))
            elif place is Place.TOOL_CALLS and name in ("arguments", "input"):
                copied[key] = self._arguments(value, name, (*path, key))
            else:
                copied[key] = self.copy(value, place, (*path, key))
        return copied

    def _message_field(self, value: Any, name: str, place: Place, role: str, path: Path) -> Any:
        if name in NAME_KEYS and isinstance(value, str) and place is not Place.TOOL_RESULTS:
            return self._visit(Text(value, Place.NAME, path, role))
        return self.copy(value, _PLACE_OF_KEY.get(name, place), path)

    def _arguments(self, value: Any, name: str, path: Path) -> Any:
        """Copy a call's arguments as one text. They keep their form, which a server may test."""
        is_encoded = name == "arguments" and isinstance(value, str)
        arguments = value
        if is_encoded:
            try:
                arguments = json.loads(value)
            except (ValueError, RecursionError):
                return self._visit(Text(value, Place.TOOL_CALLS, path))
        if arguments:
            replacement = self._visit(Text(str(value), Place.TOOL_CALLS, path))
            arguments = {"a": replacement} if isinstance(arguments, dict) else replacement
        return json.dumps(arguments) if is_encoded else arguments

    def _string(self, words: str, place: Place, path: Path) -> str:
        """Copy a text, keeping what a server or a template looks for inside it."""
        if words.startswith(BILLING_HEADER):
            return self._with_billing_header(words, place, path)
        if place is Place.ASSISTANT and "</think>" in words:
            return self._with_reasoning(words, path)
        replacement = self._visit(Text(words, place, path))
        if place is Place.IMAGES and words.startswith("data:"):
            return f"data:image/png;base64,{replacement}"
        return replacement

    def _with_billing_header(self, words: str, place: Place, path: Path) -> str:
        first_line, newline, rest = words.partition("\n")
        header = f"{BILLING_HEADER}: "
        if len(first_line) > _LONGEST_BILLING_HEADER:
            header += self._visit(Text(first_line, place, path))
        return header + newline + self._visit(Text(rest, place, path))

    def _with_reasoning(self, words: str, path: Path) -> str:
        reasoning, closing_tag, answer = words.rpartition("</think>")
        opening_tag = ""
        if reasoning.lstrip().startswith("<think>"):
            opening_tag = "<think>"
            reasoning = reasoning.replace(opening_tag, "", 1)
        reasoning = self._visit(Text(reasoning, Place.REASONING, path))
        answer = self._visit(Text(answer, Place.ASSISTANT, path))
        return opening_tag + reasoning + closing_tag + answer

    def _definition(self, value: Any, place: Place, path: Path, is_deferred: bool = False) -> Any:
        """Copy a tool or a schema, in which only descriptions and a tool's name are text."""
        if isinstance(value, list):
            return [
                self._definition(item, place, (*path, index), is_deferred)
                for index, item in enumerate(value)
            ]
        if isinstance(value, str):
            return self._string_in_definition(value, place, path)
        if not isinstance(value, dict):
            return value
        is_deferred = is_deferred or value.get("defer_loading") is True
        return {
            key: self._definition_field(key.lower(), item, place, (*path, key), is_deferred)
            for key, item in value.items()
            if key != "cache_control"
        }

    def _definition_field(
        self, name: str, value: Any, place: Place, path: Path, is_deferred: bool
    ) -> Any:
        if name in _DATA_KEYWORDS:
            return value
        if name in _NAMING_KEYWORDS and isinstance(value, dict):
            return {
                key: self._definition(item, place, (*path, key), is_deferred)
                for key, item in value.items()
            }
        if isinstance(value, str):
            is_tool_name = place is Place.TOOLS and name in NAME_KEYS
            if is_tool_name or name.endswith("description"):
                return self._visit(Text(value, place, path, is_deferred=is_deferred))
            if is_id(name):
                return self._short_id(value)
        return self._definition(value, place, path, is_deferred)

    def _string_in_definition(self, value: str, place: Place, path: Path) -> str:
        if place is Place.TOOLS and all(isinstance(step, int) for step in path[1:]):
            return self._visit(Text(value, place, path))  # the whole tool is given in words
        if len(path) > _DEEPEST_ENCODED_SCHEMA or not value.lstrip().startswith("{"):
            return value
        try:
            schema = parse_object(value.encode(errors="surrogatepass"))
        except Refusal:
            return value
        return json.dumps(self._definition(schema, place, (*path, "json")))

    def _short_id(self, original: str) -> str:
        """Give equal ids the same number. It has nine digits, since Mistral takes no other."""
        return self._short_ids.setdefault(original, str(len(self._short_ids)).zfill(9))


def marker(number: int) -> str:
    """Make a marker. Lower-case letters and digits pass any tokenizer, and suit a tool's name."""
    return f"zq{number}qz"


def markers_in(rendered: str) -> set[int]:
    """Give the numbers of the markers in a rendering."""
    return {int(number) for number in _MARKER.findall(rendered)}


def spelled(path: Path) -> str:
    """Write a path as a client's developer would, such as messages[2].name."""
    field, *steps = path
    text = str(field)[:40]
    for step in steps:
        text += f"[{step}]" if isinstance(step, int) else f".{step[:40]}"
    return text[:200]


def values_in(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Give a value and all that it holds, each after its path."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from values_in(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from values_in(item, (*path, index))


def is_id(key: str) -> bool:
    return key == "id" or key.endswith("_id")


def _holds_text(key: str, place: Place, is_message: bool) -> bool:
    """A message or a call may carry any metadata. In any other object, every string is text."""
    if is_message:
        return key in _CONTENT_KEYS or key in _PLACE_OF_KEY
    if place is Place.TOOL_CALLS:
        return key in ("function", "custom", "name", "arguments", "input")
    return key not in _OPAQUE_KEYS


def _is_for_a_service(original: JsonObject, key: str) -> bool:
    """Only Anthropic can read a sealed page of its web search, and Codex routes by these paths."""
    if original.get("type") == "agent_message":
        return key in ("author", "recipient")
    return key == "encrypted_content" and original.get("type") == "web_search_result"


def _classify(original: JsonObject, outer_place: Place) -> tuple[Place, str, bool]:
    """Give an object's place, its role, and whether it is a message, a text part or a result."""
    if outer_place is Place.TOOL_CALLS:
        return outer_place, "", False
    fields = {key.lower(): value for key, value in original.items()}
    role, kind = fields.get("role"), fields.get("type")
    place: Place = outer_place
    if isinstance(role, str):
        place = _PLACE_OF_ROLE.get(role.lower(), Place.OTHER)
        if kind in (None, "message"):
            return place, role.lower(), True
    if kind in _TEXT_PART_TYPES:
        return place, "", True
    place_of_type = _place_of_type(str(kind)[-50:])
    return place_of_type or place, "", place_of_type is Place.TOOL_RESULTS


@lru_cache(maxsize=64)
def _place_of_type(kind: str) -> Place | None:
    for pattern, place in _PLACE_OF_TYPE:
        if pattern.search(kind):
            return place
    return None
