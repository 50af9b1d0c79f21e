"""Under `run --field`, find the record in each prompt as it passes. Only its digest is kept."""

from contextlib import suppress
from functools import partial

from admission.apis.fingerprint import Said, what_is_said
from admission.backends.routes import Route
from admission.backends.tokens import Tokens
from admission.core.errors import Refusal
from admission.counting.calls import map_bounded
from admission.gate.request import Request
from admission.proof.datasets.finder import RecordSearch, texts_of
from admission.proof.ledger.format import RecordMatch
from admission.runtime import workers


async def records_in(
    finder: RecordSearch, tokens: Tokens, route: Route, request: Request
) -> list[RecordMatch]:
    def read() -> list[RecordMatch | Said]:
        body = route.parse(request.body, request.content_type)
        prompts = what_is_said(body, route.api.text_fields)
        return [one if one.ids else find(one) for one in prompts]

    def find(prompt: Said) -> RecordMatch:
        match = finder.owner(texts_of(prompt.texts))
        return match and (*match, prompt.weight)

    async def decoded(prompt: RecordMatch | Said) -> RecordMatch:
        if not isinstance(prompt, Said):
            return prompt
        text = await tokens.decode(prompt.ids, request.caller)
        return await workers.run(len(text), partial(find, prompt._replace(texts=[text])))

    with suppress(Refusal):  # the gate has its own word on such a request
        prompts = await workers.run(len(request.body), read)
        return await map_bounded(decoded, prompts)
    return []
