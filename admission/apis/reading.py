"""The readings of a field that several servers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from admission.core.errors import invalid
from admission.core.inputs import check_prompt_count
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_LABEL

Value = TypeVar("Value")

# vLLM and SGLang read requests with pydantic, so the same types coerce alike: "12" and 12.0 are 12.
_INTEGER = TypeAdapter[int | None](int | None)


def integer(body: JsonObject, field: str) -> int | None:
    """Read a field that is an integer, a null, or missing."""
    if field not in body:
        return None
    return coerced(_INTEGER, body, field, "an integer")


def label(value: Value, field: str) -> Value:
    """Check the length of a name or a role that is about to be repeated, and give it back."""
    if len(str(value)) > MAX_LABEL:
        raise invalid(f"A name or a role in `{field}` is over {MAX_LABEL} characters.", field)
    return value


def objects(value: Any, field: str) -> list[JsonObject]:
    """Read a list of objects."""
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise invalid(f"`{field}` must be a list of one or more objects.", field)
    return value


def texts(value: Any, field: str, limit: int) -> list[str]:
    """Read a string or a list of strings."""
    items = [value] if isinstance(value, str) else value
    if not (isinstance(items, list) and items and all(isinstance(item, str) for item in items)):
        raise invalid(f"`{field}` must be a string, or a list of one or more strings.", field)
    check_prompt_count(len(items), field, limit)
    return items


def text_or_empty(value: Any) -> str:
    """Read a string that may be missing. Use it inside `in_the_form_of`."""
    if value and not isinstance(value, str):
        raise TypeError("not a string")
    return value or ""


@contextmanager
def in_the_form_of(api: str, param: str) -> Iterator[None]:
    """Blame the client for a part of the wrong type, in code that restates its request."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, TypeError):
        message = f"`{param}`, or a field that goes with it, is not in the form of the {api} API."
        raise invalid(message, param) from None


def coerced(adapter: TypeAdapter[Value], body: JsonObject, field: str, expected: str) -> Value:
    """Read a field as pydantic does. `expected` describes its type, for the error."""
    try:
        return adapter.validate_python(body.get(field))
    except ValidationError:
        raise invalid(f"`{field}` must be {expected}.", field) from None
