"""Read prompts that are plain text or token ids, as vLLM and SGLang do."""

from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from admission.apis.reading import coerced
from admission.core.errors import invalid
from admission.core.inputs import check_prompt_count
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_PROMPTS
from admission.counting.prompts import Prompt, Text, TokenIds

_Ids = Annotated[list[int], Field(fail_fast=True)]
_BOOLEAN = TypeAdapter[bool | None](bool | None)
_PLAIN_PROMPTS = TypeAdapter[Any](
    _Ids
    | Annotated[list[_Ids], Field(fail_fast=True)]
    | str
    | Annotated[list[str], Field(fail_fast=True)]
)


def plain_prompts(body: JsonObject, field: str, limit: int = MAX_PROMPTS) -> list[Prompt]:
    """Read a string, a list of strings, a list of token ids, or a list of such lists."""
    value = coerced(_PLAIN_PROMPTS, body, field, "text or token ids, or a list of either")
    if value == []:
        raise invalid(f"`{field}` must not be empty.", field)
    is_one_prompt = isinstance(value, str) or isinstance(value[0], int)
    items = [value] if is_one_prompt else value
    check_prompt_count(len(items), field, limit)
    switch = coerced(_BOOLEAN, body, "add_special_tokens", "true or false")
    add_special_tokens = switch is not False  # for plain prompts, unset means true
    prompts: list[Prompt] = []
    for item in items:
        if isinstance(item, str):
            prompts.append(Text(item, add_special_tokens))
        else:
            prompts.append(TokenIds(len(item)))
    return prompts
