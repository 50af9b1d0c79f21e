"""Read JSON as Go does: a field's name ignores case, and a repeat is laid over the first."""

from collections.abc import Iterable
from typing import Any

from admission.core.errors import uncountable
from admission.core.jsonbody import JsonObject, parse_object

# Go also takes the long s and the Kelvin sign for their ASCII letters.
_LOWER = {**{code: code + 32 for code in range(65, 91)}, 0x17F: ord("s"), 0x212A: ord("k")}


def parse_as_go(raw: bytes) -> JsonObject:
    """Parse a request's body."""
    return fields(parse_object(raw, _object_of))


def fields(value: JsonObject | None) -> JsonObject:
    """Read an object as Go reads one into a struct. A map's keys, as in `options`, keep case."""
    return _object_of((key.translate(_LOWER), item) for key, item in (value or {}).items())


def _object_of(pairs: Iterable[tuple[str, Any]]) -> JsonObject:
    result: JsonObject = {}
    for key, value in pairs:
        if key in result:
            value = _laid_over(result.pop(key), value, key)
        result[key] = value
    return result


def _laid_over(first: Any, second: Any, key: str) -> Any:
    """Give what Go makes of a field that is given twice."""
    if second is None and isinstance(first, str):
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        return first | second
    if isinstance(first, list) and isinstance(second, list):
        for old, new in zip(first, second, strict=False):
            if isinstance(old, dict) and isinstance(new, dict) and old.keys() - new.keys():
                raise uncountable(key[:80], "it is given twice, and the server may mix the two")
    return second
