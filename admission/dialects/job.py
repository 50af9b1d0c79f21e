"""What a dialect makes of a request, and the readings that vLLM's dialects share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from admission.counting.prompts import Prompt, Text, TokenIds
from admission.errors import invalid
from admission.jsonbody import JsonObject
from admission.policy.inputs import Truncation, check_prompt_count
from admission.policy.output import OutputAsk

Value = TypeVar("Value")


@dataclass(slots=True)
class Job:
    prompts: Sequence[Prompt]
    # The field that holds them.
    param: str
    # None where the route generates nothing.
    output: OutputAsk | None = None
    # Where an output limit is written.
    output_fields: tuple[str, ...] = ("max_tokens",)
    truncation: Truncation | None = None
    exact: bool = True


# vLLM reads requests with pydantic, so the same types coerce alike: "12" and 12.0 are 12.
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


def truncation(body: JsonObject) -> Truncation | None:
    keep = integer(body, "truncate_prompt_tokens")
    return None if keep is None else Truncation("truncate_prompt_tokens", keep)


def plain_prompts(body: JsonObject, field: str) -> list[Prompt]:
    """Read a string, a list of strings, a list of token ids, or a list of such lists."""
    value = _coerce(_PLAIN_PROMPTS, body, field, "text or token ids, or a list of either")
    if value == []:
        raise invalid(f"`{field}` must not be empty.", field)
    items = [value] if isinstance(value, str) or isinstance(value[0], int) else value
    check_prompt_count(len(items), field)
    special = adds_special_tokens(body)
    return [Text(item, special) if isinstance(item, str) else TokenIds(len(item)) for item in items]


def objects(value: Any, field: str) -> list[JsonObject]:
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise invalid(f"`{field}` must be a list of one or more objects.", field)
    return value


def _coerce(adapter: TypeAdapter[Value], body: JsonObject, field: str, expected: str) -> Value:
    try:
        return adapter.validate_python(body.get(field))
    except ValidationError:
        raise invalid(f"`{field}` must be {expected}.", field) from None
