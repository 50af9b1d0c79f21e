"""What the kinds of server that have no /tokenize share. Only --tokenizer can count for them."""

from collections.abc import Mapping
from typing import NoReturn

from admission.apis import common
from admission.apis.replies import usage_in
from admission.backends.probe import Look
from admission.core.api import Api
from admission.core.errors import not_ready, uncountable
from admission.core.job import Reader
from admission.core.jsonbody import JsonObject, encode
from admission.core.server import Server
from admission.core.states import Unwell
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Prompt
from admission.counting.readers import chat, pooling, responses

_TEST_SECONDS = 60


def _refuse_messages(body: JsonObject) -> NoReturn:
    raise uncountable("messages", "the server has no route that counts a Messages request")


READERS: Mapping[Api, Reader[Prompt]] = {
    common.CHAT: chat.read,
    chat.BATCH_API: chat.read_batch,
    common.COMPLETIONS: chat.read_completion,
    common.RESPONSES: responses.read,
    common.MESSAGES: _refuse_messages,
    **dict.fromkeys(pooling.APIS, pooling.read),
}


def required_tokenizer(look: Look, why: str) -> LocalTokenizer:
    """Give the tokenizer of --tokenizer, or raise. `why` says what the server lacks."""
    if look.site.tokenizer:
        return look.site.tokenizer
    raise not_ready(f"{look.origin} {why}; pass --tokenizer with the model's hub name or folder")


async def usage_of_test(
    look: Look, models: list[str], path: str, request: JsonObject
) -> int | None:
    """Run one tiny request on the first model, and give the usage that it reports."""
    if models:
        request = {"model": models[0], **request}
    client = look.site.client
    answer = await client.insist(look.origin, path, encode(request), timeout=_TEST_SECONDS)
    return usage_in(answer.body, common.COMPLETIONS)


def unless_disproved(server: Server) -> Server | Unwell:
    """Mark a server unwell if its usage has shown the count wrong, until it goes or changes."""
    if server.counter is None or server.counter.disagreement is None:
        return server
    reason = f"--tokenizer does not match the server: {server.counter.disagreement}"
    return Unwell(server, reason, spared=[helper.api for helper in common.HELPERS])
