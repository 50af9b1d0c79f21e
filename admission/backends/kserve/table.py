"""KServe's Hugging Face server, which has vLLM's fields, no /tokenize, and reports no length.

It turns a tokenizer's lower-casing on, unless it runs with --disable_lower_case, and no page says
which. Where a test cannot tell, each prompt is counted both ways, and the longer count must fit.
"""

import asyncio
from dataclasses import replace
from functools import cache, partial
from urllib.parse import quote

from admission.apis import common
from admission.backends.notokenize import (
    READERS,
    required_tokenizer,
    unless_disproved,
    usage_of_test,
)
from admission.backends.probe import Kind, Look
from admission.backends.vllmstyle import Shared, TokenizedEndpoint
from admission.core.api import Api
from admission.core.endpoint import Cuts, Identity, Measurement, PendingCount
from admission.core.errors import not_ready
from admission.core.job import Caller, Job, Reader
from admission.core.jsonbody import JsonObject
from admission.core.server import Server, rows
from admission.core.states import Unwell
from admission.counting.estimatingcounter import EstimatingCounter
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Prompt, Text
from admission.counting.readers import chat
from admission.counting.tokenizing import Tokenizing, windows

_PREFIX = "/openai"
# It loads and unloads models there.
_REPOSITORY = common.management("/v2/repository/*")
_CAPITALS = Text("London Paris Warsaw Nairobi Jakarta Bogotá", add_special_tokens=True)


class KServeEndpoint(TokenizedEndpoint):
    """It counts with each tokenizer that the server may be using."""

    def __init__(
        self, api: Api, reader: Reader[Prompt], shared: Shared, candidates: list[Tokenizing]
    ) -> None:
        super().__init__(api, reader, shared)
        self._candidates = candidates

    def count(self, job: Job[Prompt], caller: Caller) -> PendingCount:
        pending_counts = [candidate.count(job.prompts, caller) for candidate in self._candidates]
        weight = sum(pending.weight for pending in pending_counts)
        return PendingCount(weight, partial(_longest_of, pending_counts))


async def _longest_of(pending_counts: list[PendingCount]) -> Measurement:
    """Give the longest count, with room for the usage of any."""
    measurements = [await pending.finish() for pending in pending_counts]
    longest = max(measurements, key=lambda measurement: measurement.count.longest)
    least = min(measurement.count.usage_range.start for measurement in measurements)
    beyond = max(measurement.count.usage_range.stop for measurement in measurements)
    return replace(longest, count=replace(longest.count, usage_range=range(least, beyond)))


def _read_chat(body: JsonObject) -> Job[Prompt]:
    """Read a chat for a server that ignores `max_completion_tokens`."""
    job = chat.read(body)
    if job.output is None or job.output.param != "max_completion_tokens":
        return job
    misplaced = body.get("max_tokens") != job.output.tokens
    return replace(job, output=replace(job.output, misplaced=misplaced))


async def _signature(look: Look) -> list[str] | None:
    """Give the names of its models, which it lists in a form of its own."""
    names = (await look.get("/v1/models")).body.get("models")
    if not isinstance(names, list):
        return None
    return [str(name) for name in names]


async def _table(look: Look, identity: Identity) -> Server | Unwell | None:
    names = await _signature(look) or []
    ready = await look.get("/v2/health/ready")
    if ready.status == 404 or (await look.first_health()).status != 404:
        return None
    if ready.status != 200:
        raise not_ready(f"KServe's {look.origin}/v2/health/ready {ready.summary}")
    # That route is 200 while a model still loads, so each model is asked too.
    for name in names:
        if (await look.get(f"/v2/models/{quote(name, safe='')}/ready")).status >= 500:
            raise not_ready(f"KServe's model {name!r} is not ready")

    tokenizer = required_tokenizer(look, "is KServe, which has no /tokenize")
    model_len = look.least_length()
    counters = await identity.kept.learn("counters", partial(_counters, look, tokenizer, names))
    window_of = windows({}, model_len, cuts_for_output=True)
    candidates = [Tokenizing(counter, window_of) for counter in counters]
    shared = Shared(look.site, identity, Cuts.UNASKED, candidates[0])
    readers = {**READERS, common.CHAT: _read_chat}
    endpoints = [KServeEndpoint(api, reader, shared, candidates) for api, reader in readers.items()]

    server = KIND.server(
        identity,
        dict.fromkeys(names),
        *endpoints,
        *common.HELPERS,
        _REPOSITORY,
        model_len=model_len,
        counter=counters[0],
    )
    prefixed = {_PREFIX + path: row for path, row in rows(*endpoints).items()}
    return unless_disproved(replace(server, routes=prefixed | dict(server.routes)))


async def _counters(look: Look, cased: LocalTokenizer, names: list[str]) -> list[EstimatingCounter]:
    """Give a counter for each case, upper or lower, that the server's usage does not rule out."""
    if not cased.keeps_case:
        return [EstimatingCounter(cased)]
    lowering = await asyncio.to_thread(_lower_casing, cased.name)
    by_length = {tokenizer.length(_CAPITALS): tokenizer for tokenizer in (cased, lowering)}
    if len(by_length) == 1:
        return [EstimatingCounter(cased)]  # the switch does nothing to this tokenizer
    if look.site.may_run:
        for prefix in _PREFIX, "":
            path = f"{prefix}/v1/embeddings"
            usage = await usage_of_test(look, names, path, {"input": _CAPITALS.text})
            if usage in by_length:
                return [EstimatingCounter(by_length[usage])]
    return [EstimatingCounter(cased), EstimatingCounter(lowering)]


@cache
def _lower_casing(name: str) -> LocalTokenizer:
    return LocalTokenizer(name, do_lower_case=True)


KIND = Kind(
    "kserve",
    "KServe",
    apis=(*READERS, _REPOSITORY.api),
    closed=(":predict", ":explain", "/infer"),
    signature=_signature,
    table=_table,
)
