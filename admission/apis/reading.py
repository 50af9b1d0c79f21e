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
    return coerced(_INTEGER, body, field, "an integer") if field in body else None


def label(value: Value, field: str) -> Value:
    """A name or a role that is about to be repeated."""
    if len(value if isinstance(value, str) else str(value)) > MAX_LABEL:
        raise invalid(f"A name or a role in `{field}` is over {MAX_LABEL} characters.", field)
    return value


def objects(value: Any, field: str) -> list[JsonObject]:
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise invalid(f"`{field}` must be a list of one or more objects.", field)
    return value


def texts(value: Any, field: str, limit: int) -> list[str]:
    """Read a string or a list of strings."""
    items = [value] if isinstance(value, str) else value
    if not (isinstance(items, list) and items and all(isinstance(one, str) for one in items)):
        raise invalid(f"`{field}` must be a string, or a list of one or more strings.", field)
    check_prompt_count(len(items), field, limit)
    return items


@contextmanager
def in_the_form_of(api: str, param: str) -> Iterator[None]:
    """Around code that restates a request: a part of the wrong type is the client's mistake."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, TypeError):
        message = f"`{param}`, or a field that goes with it, is not in the form of the {api} API."
        raise invalid(message, param) from None


def coerced(adapter: TypeAdapter[Value], body: JsonObject, field: str, expected: str) -> Value:
    try:
        return adapter.validate_python(body.get(field))
    except ValidationError:
        raise invalid(f"`{field}` must be {expected}.", field) from None
