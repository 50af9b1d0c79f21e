"""Cohere's /v2/embed, which cuts a long input unless it is told not to."""

from admission.apis import envelopes
from admission.apis.reading import in_the_form_of, integer, objects, texts
from admission.core.api import Api
from admission.core.errors import invalid
from admission.core.inputs import Slicing, Truncation, check_prompt_count
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS
from admission.counting.prompts import Chat, Prompt, Text, characters

_FIELDS = ("texts", "inputs", "images")


def read(body: JsonObject) -> Job[Prompt]:
    """Read a request. The prefix that `input_type` picks is not among the prompts."""
    fields = [name for name in _FIELDS if body.get(name) is not None]
    if len(fields) != 1:
        raise invalid("The request must have exactly one of `texts`, `inputs` and `images`.")
    (field,) = fields
    prompts = _prompts(body, field)
    truncation = _truncation(body, prompts)
    return Job(
        prompts,
        field,
        truncation=truncation,
        # `max_tokens` stays, since the server then rejects a longer input.
        switches_to_disable={"truncate": "NONE"} if truncation else {},
        model=body.get("model"),
        renamed={"prompt": field, "messages": field},
    )


def _prompts(body: JsonObject, field: str) -> list[Prompt]:
    if field == "texts":
        return [Text(text, True) for text in texts(body[field], field, MAX_INPUTS)]
    if field == "images":
        urls = texts(body[field], field, MAX_INPUTS)
        return [_chat([{"type": "image_url", "image_url": {"url": url}}]) for url in urls]
    check_prompt_count(len(objects(body[field], field)), field, MAX_INPUTS)
    with in_the_form_of("Cohere embed", field):
        return [_chat([_part(part) for part in item["content"]]) for item in body[field]]


def _part(part: JsonObject) -> JsonObject:
    kind = part["type"]
    return {"type": kind, kind: part[kind]}


def _chat(parts: list[JsonObject]) -> Chat:
    return Chat({"messages": [{"role": "user", "content": parts}], "add_generation_prompt": False})


def _truncation(body: JsonObject, prompts: list[Prompt]) -> Truncation | None:
    side = body.get("truncate", "END")
    keep = integer(body, "max_tokens")
    if side == "NONE":
        return None
    slicing = None
    if side == "START":
        slicing = Slicing("truncate", max(map(characters, prompts)))
    if keep is None:
        return Truncation("truncate", -1, slicing)
    return Truncation("max_tokens", keep, slicing)


API = Api(
    name="/v2/embed",
    envelope=envelopes.openai,
    text_fields=_FIELDS,
    answer_keys=("embeddings",),
    usage_key="billed_units",
)
