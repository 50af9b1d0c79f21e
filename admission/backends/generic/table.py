"""Any other server with OpenAI's API. It has no /tokenize, so --tokenizer alone counts for it.

Its bodies are read with vLLM's fields, since it may be a vLLM behind a gateway. Nothing is known
of how it cuts, so every reply is checked before it is passed on.
"""

from functools import partial

from admission.apis import common
from admission.backends.notokenize import (
    READERS,
    required_tokenizer,
    unless_disproved,
    usage_of_test,
)
from admission.backends.probe import Kind, Look
from admission.backends.vllmstyle import Shared, TokenizedEndpoint
from admission.core.audit import Over, Short, audit
from admission.core.endpoint import Cuts, Identity
from admission.core.job import Caller
from admission.core.server import Server
from admission.core.states import Unwell
from admission.counting.estimatingcounter import EstimatingCounter
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Text
from admission.counting.samples import TEXTS
from admission.counting.tokenizing import Tokenizing, windows

_TEST_TEXT = " ".join(TEXTS[:4])


async def _signature(look: Look) -> object:
    """Give OpenAI's list of models, which is empty if it is behind a key."""
    listing = await look.get("/v1/models")
    if isinstance(listing.body.get("data"), list):
        return await look.model_lengths()
    if listing.status == 401 and (await look.first_health()).status == 200:
        return {}
    return None


async def _table(look: Look, identity: Identity) -> Server | Unwell | None:
    why = "has OpenAI's API, but no /tokenize that counts as vLLM's does"
    tokenizer = required_tokenizer(look, why)
    models = await look.model_lengths()
    model_len = look.least_length(*models.values())
    counter = await identity.kept.learn("counter", partial(_tested_counter, look, tokenizer))

    tokenizing = Tokenizing(counter, windows(models, model_len, cuts_for_output=True))
    shared = Shared(look.site, identity, Cuts.UNASKED, tokenizing)
    endpoints = [TokenizedEndpoint(api, reader, shared) for api, reader in READERS.items()]
    server = KIND.server(
        identity, models, *endpoints, *common.HELPERS, model_len=model_len, counter=counter
    )
    return unless_disproved(server)


async def _tested_counter(look: Look, tokenizer: LocalTokenizer) -> EstimatingCounter:
    """Make the counter, and compare one of its counts with the server's usage."""
    counter = EstimatingCounter(tokenizer)
    if not look.site.may_run:
        return counter
    count = await counter.count([Text(_TEST_TEXT, add_special_tokens=True)], Caller())
    models = list(await look.model_lengths())
    request = {"prompt": _TEST_TEXT, "max_tokens": 1}
    usage = await usage_of_test(look, models, "/v1/completions", request)

    result = audit(count, usage)
    withholds = look.site.settings.on_count_mismatch == "withhold"
    if isinstance(result, Over) or (isinstance(result, Short) and withholds):
        why = f"it counted {count.total} tokens in a test where the server reported {usage}"
        counter.give_up_local(why)
    return counter


KIND = Kind(
    "generic", "the server", apis=tuple(READERS), closed=(), signature=_signature, table=_table
)
