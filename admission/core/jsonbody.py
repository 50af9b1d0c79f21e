"""Parse a body as the servers behind will, within bounds on its depth and its size in memory."""

import json
import sys
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from admission.core.errors import invalid

JsonObject = dict[str, Any]

MAX_DEPTH = 200
# Parsed, `[],` takes twenty times its bytes, so the limit on bytes does not bound memory.
MAX_NODES = 3_000_000

# One emoji makes a text four bytes a letter, and parsing and rendering hold three copies and more.
_PARSING_BYTES_PER_BYTE = 14
# Large bodies are parsed one at a time, so this much is set aside once, for all of them.
_FREE_PARSING_BYTES = 512 * 1024 * 1024

_COMPACT = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def parse_object(
    raw: bytes, make_object: Callable[[list[tuple[str, Any]]], JsonObject] | None = None
) -> JsonObject:
    """Parse a client's body, or raise. `make_object` is given each object's keys and values."""
    try:
        check_structure(raw)
        # Faster parsers differ on byte-order marks, NaN and surrogates, and so on the prompt.
        body = json.loads(raw, object_pairs_hook=make_object)
    except ValueError as error:
        raise invalid(f"The request body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise invalid("The request body must be a JSON object.")
    return body


def object_or_empty(raw: bytes) -> JsonObject:
    """Parse what a server sent. Anything but a JSON object gives an empty one."""
    try:
        parsed = json.loads(raw)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def check_structure(raw: bytes) -> None:
    """Refuse JSON that is too deep or has too many parts, without building any of it."""
    if len(raw) <= MAX_NODES and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return
    text = raw
    encoding = json.detect_encoding(raw)
    if not encoding.startswith("utf-8"):
        text = raw.decode(encoding, "surrogatepass").encode("ascii", "replace")
    # Keep only the quotes that open and close strings, and the brackets, commas and colons.
    if b"\\" in text:  # this search is far quicker than the two below
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(None, _NOT_STRUCTURE)
    strings = marks.count(b'"') // 2
    _check_nodes(strings)
    # Every other piece between quotes is outside a string. Most strings are empty by now.
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    brackets = outside_strings.translate(None, b",:")
    # A comma, a colon or an opening bracket comes before each key and each value.
    _check_nodes(len(outside_strings) - len(brackets) // 2)
    depth = max(accumulate(map(_DEPTH_STEP.__getitem__, brackets)), default=0)
    if depth > MAX_DEPTH:
        raise invalid(f"The JSON is nested {depth} levels deep; the limit is {MAX_DEPTH}.")


def _check_nodes(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise invalid(f"The JSON has {nodes} or more keys and values; the limit is {MAX_NODES}.")


def encode(value: Any) -> bytes:
    """Encode as UTF-8, in which a lone surrogate stays the escape that the client sent."""
    return _COMPACT.encode(value).encode(errors="backslashreplace")


def merged(*objects: bytes) -> bytes:
    """Join objects that `encode` has made into one. Parsing them again would take more memory.

    A field that two of them have is there twice, and the servers take the later.
    """
    insides = [encoded.removeprefix(b"{").removesuffix(b"}") for encoded in objects]
    return b"{" + b",".join(inside for inside in insides if inside) + b"}"


def parsing_charge(size: int) -> int:
    """The memory that work on a body of `size` bytes may take, beyond what is set aside."""
    return max(size * _PARSING_BYTES_PER_BYTE - _FREE_PARSING_BYTES, 0)


def leaves(value: Any) -> Iterator[Any]:
    """Every string, number, boolean and null in a parsed value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def footprint(value: Any) -> int:
    """Give the bytes of memory that a parsed value takes."""
    size = sys.getsizeof(value)
    if isinstance(value, dict):
        size += sum(map(footprint, value.keys())) + sum(map(footprint, value.values()))
    elif isinstance(value, list):
        size += sum(map(footprint, value))
    return size


def utf8(text: str) -> bytes:
    """Encode a client's text, which JSON's escapes allow to be ill-formed."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise invalid("The prompt holds a lone surrogate, which is not valid Unicode.") from None
