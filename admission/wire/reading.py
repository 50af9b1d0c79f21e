"""The readings of a field that several servers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from admission.core.errors import invalid
from admission.core.inputs import check_prompt_count
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_LABEL, MAX_PROMPTS
from admission.tokenizer.prompts import Prompt, Text, TokenIds

Value = TypeVar("Value")

# vLLM and SGLang read requests with pydantic, so the same types coerce alike: "12" and 12.0 are 12.
_Ids = Annotated[list[int], Field(fail_fast=True)]
_INTEGER = TypeAdapter[int | None](int | None)
_BOOLEAN = TypeAdapter[bool | None](bool | None)
_PLAIN_PROMPTS = TypeAdapter[Any](
    _Ids
    | Annotated[list[_Ids], Field(fail_fast=True)]
    | str
    | Annotated[list[str], Field(fail_fast=True)]
)


def integer(body: JsonObject, field: str) -> int | None:
    return _coerce(_INTEGER, body, field, "an integer") if field in body else None


def adds_special_tokens(body: JsonObject) -> bool:
    """For plain prompts, where unset means true."""
    return _coerce(_BOOLEAN, body, "add_special_tokens", "true or false") is not False


def plain_prompts(body: JsonObject, field: str, limit: int = MAX_PROMPTS) -> list[Prompt]:
    """Read a string, a list of strings, a list of token ids, or a list of such lists."""
    value = _coerce(_PLAIN_PROMPTS, body, field, "text or token ids, or a list of either")
    if value == []:
        raise invalid(f"`{field}` must not be empty.", field)
    items = [value] if isinstance(value, str) or isinstance(value[0], int) else value
    check_prompt_count(len(items), field, limit)
    special = adds_special_tokens(body)
    return [Text(item, special) if isinstance(item, str) else TokenIds(len(item)) for item in items]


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


def _coerce(adapter: TypeAdapter[Value], body: JsonObject, field: str, expected: str) -> Value:
    try:
        return adapter.validate_python(body.get(field))
    except ValidationError:
        raise invalid(f"`{field}` must be {expected}.", field) from None
