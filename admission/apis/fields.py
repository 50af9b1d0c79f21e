"""The fields that hold a request's texts, and how they make up its prompts.

Each API names its own fields once, in `Api.text_fields`. This module says what each of those is.
The skeleton, the fingerprints and the search for records all go by it, so they agree on what a
request holds.

Ledgers store fingerprints, so `split` must never change its result for a given body and version.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from admission.core.jsonbody import JsonObject
from admission.core.limits import MAX_INPUTS
from admission.core.unread import Place


class Part(Enum):
    """The part that a field plays in a request's prompts."""

    # It holds one prompt, or a list of them.
    PROMPTS = auto()
    # Each pair of a query and a document is a prompt.
    QUERIES = auto()
    DOCUMENTS = auto()
    # Each question of a decision is a prompt.
    QUESTIONS = auto()
    # It comes before each prompt, as a system message does.
    PREAMBLE = auto()
    # It goes with each prompt.
    SHARED = auto()


class Field(NamedTuple):
    part: Part
    # The place of its texts, unless a role or a type inside it says otherwise.
    place: Place
    # A client may send it to an API that lacks it, in the belief that the model will read it.
    may_stray: bool = False


# If a body has two fields of one part, the first that is listed plays it, and the other is shared.
FIELDS = {
    "messages": Field(Part.PROMPTS, Place.USER),
    "prompt": Field(Part.PROMPTS, Place.USER),
    "input": Field(Part.PROMPTS, Place.USER),
    "texts": Field(Part.PROMPTS, Place.USER),
    "inputs": Field(Part.PROMPTS, Place.USER),
    "content": Field(Part.PROMPTS, Place.USER),
    "images": Field(Part.PROMPTS, Place.IMAGES, may_stray=True),
    "query": Field(Part.QUERIES, Place.USER),
    "queries": Field(Part.QUERIES, Place.USER),
    "data_1": Field(Part.QUERIES, Place.USER),
    "text_1": Field(Part.QUERIES, Place.USER),
    "documents": Field(Part.DOCUMENTS, Place.DOCUMENTS, may_stray=True),
    "items": Field(Part.DOCUMENTS, Place.USER),
    "data_2": Field(Part.DOCUMENTS, Place.USER),
    "text_2": Field(Part.DOCUMENTS, Place.USER),
    "questions": Field(Part.QUESTIONS, Place.USER),
    "instructions": Field(Part.PREAMBLE, Place.SYSTEM, may_stray=True),
    "system": Field(Part.PREAMBLE, Place.SYSTEM, may_stray=True),
    "state": Field(Part.SHARED, Place.USER),
    "instruction": Field(Part.SHARED, Place.INSTRUCTION),
    "tools": Field(Part.SHARED, Place.TOOLS, may_stray=True),
    "functions": Field(Part.SHARED, Place.TOOLS, may_stray=True),
    "suffix": Field(Part.SHARED, Place.SUFFIX, may_stray=True),
}
# Each of these gives the form of the answer, on some API or server.
SCHEMA_FIELDS = (
    "response_format",
    "text",
    "format",
    "output_config",
    "output_format",
    "structured_outputs",
    "structural_tag",
    "guided_json",
    "json_schema",
)
_SAMPLING = re.compile(
    r"(max|min)_\w*tokens|n|n_predict|temperature|top_[pk]|seed|stop\w*|stream\w*|\w+_penalty"
    r"|user|\w*metadata|\w+_id|prompt_cache_key|cache_salt|context|logit_bias"
)
# Ollama's /api/generate puts these in the prompt too, though they are no texts to be looked for.
_OLLAMA_GENERATE_EXTRAS = ("template", "images", "context")


@dataclass(frozen=True, slots=True)
class Prompts:
    """A request with one prompt or several, each a text, a conversation or token ids."""

    prompts: list[Any]
    shared: JsonObject


@dataclass(frozen=True, slots=True)
class Pairs:
    """A request that scores. It has one query for all its documents, or one for each."""

    queries: list[Any]
    documents: list[Any]
    shared: JsonObject


@dataclass(frozen=True, slots=True)
class Questions:
    """A decision. Its record is among what is shared."""

    questions: list[Any]
    # Each question's id, where they were given as an object.
    ids: list[str] | None
    shared: JsonObject


def is_sampling(name: str) -> bool:
    """Whether a field is known to have no bearing on how a conversation is rendered."""
    return _SAMPLING.fullmatch(name) is not None


def names_of(part: Part) -> list[str]:
    """Name the fields that play a part."""
    return [name for name, field in FIELDS.items() if field.part is part]


def places_of_texts(text_fields: Collection[str]) -> dict[str, Place]:
    """Give each field in which a request to an API may have a text, with the text's place."""
    places = {name: FIELDS[name].place for name in text_fields}
    places |= {name: field.place for name, field in FIELDS.items() if field.may_stray}
    return places | dict.fromkeys(SCHEMA_FIELDS, Place.SCHEMA)


def are_several(prompts: Any) -> bool:
    """Whether a field's value is a list of prompts, and not of token ids or of a chat's turns."""
    return isinstance(prompts, list) and bool(prompts) and isinstance(prompts[0], str | list)


def given(body: JsonObject, text_fields: Collection[str]) -> JsonObject:
    """Pick those of an API's fields that a body has."""
    return {name: body[name] for name in text_fields if body.get(name) not in (None, [])}


def split(
    body: JsonObject, text_fields: Collection[str], version: int = 2
) -> Prompts | Pairs | Questions:
    """Divide what the model reads into the prompts, and what they share.

    `version` is the ledger's. In version 1, only the API's own fields counted.
    """
    shared = given(body, text_fields)
    if version > 1:
        shared |= _inputs_of_the_template(body, text_fields)

    if questions_field := _first_present(Part.QUESTIONS, shared):
        questions = shared.pop(questions_field)
        if isinstance(questions, dict):
            values = list(questions.values())
            return Questions(values[:MAX_INPUTS], list(questions)[:MAX_INPUTS], shared)
        return Questions(_as_list(questions), None, shared)

    if query_field := _first_present(Part.QUERIES, shared):
        queries = shared.pop(query_field)
        document_field = _first_present(Part.DOCUMENTS, shared)
        documents = shared.pop(document_field) if document_field else None
        return Pairs(_as_list(queries), _as_list(documents), shared)

    if prompt_field := _first_present(Part.PROMPTS, shared):
        return Prompts(prompts_in(shared.pop(prompt_field)), shared)
    return Prompts([], shared)


def prompts_in(value: Any) -> list[Any]:
    """List the prompts in a field's value."""
    return _as_list(value) if are_several(value) else [value]


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list) and value:
        return value[:MAX_INPUTS]  # a request with more is refused
    return [value]


def _first_present(part: Part, fields: JsonObject) -> str | None:
    return next((name for name in names_of(part) if name in fields), None)


def _inputs_of_the_template(body: JsonObject, text_fields: Collection[str]) -> JsonObject:
    """Pick the other fields that can put words in a prompt."""
    names = ["chat_template"]
    is_ollama_generate = "system" in text_fields and "prompt" in text_fields
    if is_ollama_generate:
        names += _OLLAMA_GENERATE_EXTRAS
    inputs = {name: body[name] for name in names if body.get(name)}
    arguments = body.get("chat_template_kwargs")
    if isinstance(arguments, dict):
        texts = {name: value for name, value in arguments.items() if not _is_a_switch(value)}
        if texts:
            inputs["chat_template_kwargs"] = texts
    return inputs


def _is_a_switch(argument: Any) -> bool:
    """Whether a template's argument is one word, such as true or "low", and so no data."""
    return not isinstance(argument, list | dict) and " " not in str(argument)
