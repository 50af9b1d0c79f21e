"""Under `run --against`, find the record in each prompt as it passes. Only its digest is kept."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from admission.apis import fields
from admission.apis.fields import Pairs, Prompts, Questions
from admission.apis.fingerprint import is_token_ids
from admission.backends.routes import Route
from admission.backends.tokens import Tokens
from admission.core.errors import Refusal
from admission.core.jsonbody import JsonObject
from admission.counting.calls import map_bounded
from admission.gate.request import Request
from admission.proof.datasets.finder import RecordSearch
from admission.proof.datasets.recordtexts import texts_of
from admission.proof.ledger.format import RecordMatch
from admission.runtime import workers


class Wording(NamedTuple):
    """One prompt as its texts, or else as token ids."""

    texts: list[Any]
    token_ids: list[int] | None = None
    # How many askings of its record it stands for. A decision's questions together are one.
    weight: int = 1


async def records_in(
    search: RecordSearch, tokens: Tokens, route: Route, request: Request
) -> list[RecordMatch]:
    """Give the record of each prompt of a request, or None for a prompt that has none."""

    def search_the_texts() -> list[RecordMatch | Wording]:
        """A prompt of token ids is left as it is, since it takes a call to decode."""
        body = route.parse(request.body, request.content_type)
        return [
            wording if wording.token_ids else _record_in(wording, search)
            for wording in wordings(body, route.api.text_fields)
        ]

    async def search_the_token_ids(result: RecordMatch | Wording) -> RecordMatch:
        if not isinstance(result, Wording):
            return result
        text = await tokens.decode(result.token_ids or [], request.caller)
        return await workers.run(len(text), partial(_record_in, Wording([text]), search))

    try:
        results = await workers.run(len(request.body), search_the_texts)
        return await map_bounded(search_the_token_ids, results)
    except Refusal:
        return []  # the gate has its own word on such a request


def wordings(body: JsonObject, text_fields: Collection[str]) -> list[Wording]:
    """Give the wording of each prompt, in the order of the fingerprints."""
    match fields.split(body, text_fields):
        case Questions(questions, _, shared):
            return [
                Wording([shared, question], weight=1 if index == 0 else 0)
                for index, question in enumerate(questions)
            ]
        case Pairs(queries, documents, _):
            return [
                Wording([queries[index % len(queries)], document])
                for index, document in enumerate(documents)
            ]
        case Prompts(prompts, shared):
            return [_wording_of(prompt, shared) for prompt in prompts]


def _wording_of(prompt: Any, shared: JsonObject) -> Wording:
    if is_token_ids(prompt):
        return Wording([], prompt)
    return Wording([shared, _without_labels(prompt)])


def _without_labels(value: Any) -> Any:
    """Leave out the roles and types, which would stand between the parts of a text."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "type")]
    if isinstance(value, list):
        return [_without_labels(item) for item in value]
    return value


def _record_in(wording: Wording, search: RecordSearch) -> RecordMatch:
    found = search.sighting(texts_of(wording.texts), wording.weight)
    if found is None:
        return None
    return found.digest, found.share, found.weight, found.whole_texts or [], found.reaches_an_end
