"""The texts of a record, in the form in which they are looked for in prompts.

Tasks strip and join white space in their own ways, and a client may send a record as a JSON string.
So white space and backslash escapes are left out, of the record and of the prompt alike.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from admission.core.jsonbody import JsonObject, leaves

# A shorter text than this, in bytes, could stand in a prompt by chance.
LEAST_TELLING = 12
# A text of this many bytes is looked for even if --field names other fields.
LONG_TEXT = 100

_WHITE_SPACE = b" \t\n\r\v\f"
_CODE_POINTS = re.compile(r"(?:\\+u[0-9a-fA-F]{4})+")
_OTHER_ESCAPE = re.compile(r"\\+[nrtfb]?")
# The ledger keeps the names of fields, and a table that has no header has text in their position.
_PLAIN_NAME = re.compile(r"[\w.\[\]-]{1,64}")


class Text(NamedTuple):
    field: str
    content: bytes
    is_named: bool
    # It is an item of a list, and so may come in a prompt of its own.
    is_item: bool


class Searchable(NamedTuple):
    """A record, as the search needs it."""

    # The first is of all its texts. Any second is of the named ones, as ledger version 2 has it.
    digests: tuple[str, ...]
    texts: tuple[Text, ...]


def searchable(row: JsonObject, named_values: Mapping[str, Any]) -> Searchable:
    """Take a row's texts: all those that --field names, and the others that are worth a search."""
    named = [
        Text(name, content, is_named=True, is_item=is_item)
        for name, value in named_values.items()
        for leaf, _, is_item in _leaves_in(value, name, is_item=False)
        if not isinstance(leaf, bool) and (content := squeezed(str(leaf)))
    ]
    least_size = LONG_TEXT if named_values else 1
    taken = {text.content for text in named}
    others = []
    for number, (key, value) in enumerate(row.items(), 1):
        for leaf, path, is_item in _leaves_in(value, key, is_item=False):
            content = squeezed(leaf) if isinstance(leaf, str) else b""
            if len(content) >= least_size and content not in taken:
                name = path if _PLAIN_NAME.fullmatch(path) else f"field {number}"
                others.append(Text(name, content, is_named=False, is_item=is_item))

    digests = []
    if others:
        all_texts = b" ".join(text.content for text in (*named, *others))
        digests.append(hashlib.sha256(all_texts).hexdigest()[:32])
    if named or not others:
        digests.append(_digest(list(named_values.values())))
    return Searchable(tuple(digests), (*named, *others))


def texts_of(value: Any) -> list[bytes]:
    """Give the texts in a prompt."""
    texts = (squeezed(str(leaf)) for leaf in leaves(value) if leaf is not None)
    return [text for text in texts if text]


def squeezed(text: str) -> bytes:
    """Give a text without its white space and its escapes."""
    if "\\" in text:
        text = _OTHER_ESCAPE.sub("", _CODE_POINTS.sub(_decoded, text))
    return _without_white_space(text)


def _decoded(escapes: re.Match[str]) -> str:
    with_one_backslash = re.sub(r"\\+", r"\\", escapes[0])
    return str(json.loads(f'"{with_one_backslash}"'))


def _without_white_space(text: str) -> bytes:
    return text.encode(errors="surrogatepass").translate(None, _WHITE_SPACE)


def _digest(values: list[Any]) -> str:
    """Ledgers store this, so it never changes for given values."""
    texts = (_without_white_space(str(leaf)) for leaf in leaves(values) if leaf is not None)
    return hashlib.sha256(b" ".join(text for text in texts if text)).hexdigest()[:32]


def _leaves_in(value: Any, path: str, is_item: bool) -> Iterator[tuple[Any, str, bool]]:
    """Give each value that is not null, with its keys, and whether it is inside a list."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves_in(inner, f"{path}.{key}", is_item)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves_in(inner, path, is_item=True)
    elif value is not None:
        yield value, path, is_item
