"""Any other server with OpenAI's API. It has no /tokenize, so --tokenizer alone counts for it.

Its bodies are read with vLLM's fields, since it may be a vLLM behind a gateway. Nothing is known
of how it cuts, so every reply is checked before it is passed on.
"""

from collections.abc import Mapping
from functools import partial
from typing import NoReturn

from admission.apis import common
from admission.apis.replies import usage_in
from admission.backends.probe import Kind, Look
from admission.backends.vllm.endpoints import POOLING_APIS, Maker
from admission.core.audit import Over, Short, audit
from admission.core.errors import not_ready, uncountable
from admission.core.job import Caller, Read
from admission.core.jsonbody import JsonObject, encode
from admission.core.server import Api, Cuts, Identity, Row, Server
from admission.core.states import Unwell
from admission.counting.local import LocalTokenizer
from admission.counting.localcounter import LocalCounter
from admission.counting.prompts import Prompt, Text
from admission.counting.readers import chat, pooling, responses
from admission.counting.samples import TEXTS
from admission.counting.tokenizing import Tokenizing, windows

_TEST_SECONDS = 60
_TEST_TEXT = " ".join(TEXTS[:4])


def _no_messages(body: JsonObject) -> NoReturn:
    raise uncountable("messages", "the server has no route that counts a Messages request")


READERS: Mapping[Api, Read[Prompt]] = {
    common.CHAT: chat.read,
    chat.BATCH_API: chat.read_batch,
    common.COMPLETIONS: chat.read_completion,
    common.RESPONSES: responses.read,
    common.MESSAGES: _no_messages,
    **dict.fromkeys(POOLING_APIS, pooling.read),
}


def required_tokenizer(look: Look, why: str) -> LocalTokenizer:
    if tokenizer := look.site.tokenizer:
        return tokenizer
    raise not_ready(f"{look.origin} {why}; pass --tokenizer with the model's hub name or folder")


async def usage_of_test(
    look: Look, models: list[str], path: str, request: JsonObject
) -> int | None:
    """Run one tiny request on the first model, and give its bill if it has one."""
    payload = encode({"model": models[0], **request} if models else request)
    answer = await look.site.client.insist(look.origin, path, payload, timeout=_TEST_SECONDS)
    return usage_in(answer.body, common.COMPLETIONS)


def unless_disproved(server: Server) -> Server | Unwell:
    """A bill that showed the count wrong stands until the server goes away or changes."""
    if server.counter and (why := server.counter.disagreement):
        spared = [helper.api for helper in common.HELPERS]
        return Unwell(server, f"--tokenizer does not match the server: {why}", spared)
    return server


async def _signature(look: Look) -> object:
    """OpenAI's list of models, which may be behind a key."""
    listing = await look.get("/v1/models")
    if isinstance(listing.body.get("data"), list):
        return await look.model_lengths()
    if listing.status == 401 and (await look.first_health()).status == 200:
        return {}
    return None


async def _table(look: Look, identity: Identity) -> Server | Unwell | None:
    why = "has OpenAI's API, but no /tokenize that counts as vLLM's does"
    tokenizer, models = required_tokenizer(look, why), await look.model_lengths()
    model_len = look.least_length(*models.values())
    counter = await identity.kept.learn("counter", partial(_tested, look, tokenizer))
    engine = Tokenizing(counter, windows(models, model_len, cuts_for_output=True))
    make = Maker(look.site, identity, Cuts.UNASKED)
    listed: list[Row] = [
        make(api, read, engine.count, engine.show) for api, read in READERS.items()
    ]
    listed += common.HELPERS
    server = KIND.server(identity, models, *listed, model_len=model_len, counter=counter)
    return unless_disproved(server)


async def _tested(look: Look, tokenizer: LocalTokenizer) -> LocalCounter:
    counter = LocalCounter(tokenizer)
    if look.site.may_run:
        count = await counter.count([Text(_TEST_TEXT, True)], Caller())
        request = {"prompt": _TEST_TEXT, "max_tokens": 1}
        billed = await usage_of_test(
            look, list(await look.model_lengths()), "/v1/completions", request
        )
        found, strict = audit(count, billed), look.site.settings.on_count_mismatch == "withhold"
        if isinstance(found, Over) or (isinstance(found, Short) and strict):
            why = f"it counted {count.total} tokens in a test where the server reported {billed}"
            counter.give_up_local(why)
    return counter


KIND = Kind("generic", "the server", tuple(READERS), (), _signature, _table)
