"""KServe's Hugging Face server, which has vLLM's fields, no /tokenize, and reports no length."""

import asyncio
from dataclasses import replace
from functools import cache, partial
from urllib.parse import quote

from admission.apis import common
from admission.backends.generic.table import (
    READERS,
    required_tokenizer,
    unless_disproved,
    usage_of_test,
)
from admission.backends.probe import Kind, Look
from admission.backends.vllm.endpoints import Maker
from admission.core.errors import not_ready
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject
from admission.core.server import Cuts, Identity, Measurement, PendingCount, Server, rows
from admission.core.states import Unwell
from admission.counting.local import LocalTokenizer
from admission.counting.localcounter import LocalCounter
from admission.counting.prompts import Prompt, Text
from admission.counting.readers import chat
from admission.counting.tokenizing import Tokenizing, windows

_PREFIX = "/openai"
# It loads and unloads models there.
_REPOSITORY = common.management("/v2/repository/*")
_CAPITALS = Text("London Paris Warsaw Nairobi Jakarta Bogotá", add_special_tokens=True)


async def _signature(look: Look) -> list[str] | None:
    """Its list of models is its own, and has only their names."""
    listed = (await look.get("/v1/models")).body.get("models")
    return [str(name) for name in listed] if isinstance(listed, list) else None


async def _table(look: Look, identity: Identity) -> Server | Unwell | None:
    names, ready = await _signature(look) or [], await look.get("/v2/health/ready")
    if ready.status == 404 or (await look.first_health()).status != 404:
        return None
    if ready.status != 200:
        raise not_ready(f"KServe's {look.origin}/v2/health/ready answered {ready.status}")
    # That route is 200 while a model still loads, so each model is asked too.
    for name in names:
        if (await look.get(f"/v2/models/{quote(name, safe='')}/ready")).status >= 500:
            raise not_ready(f"KServe's model {name!r} is not ready")
    tokenizer = required_tokenizer(look, "is KServe, which has no /tokenize")
    model_len = look.least_length()
    counters = await identity.kept.learn("counters", partial(_counters, look, tokenizer, names))
    engines = [Tokenizing(one, windows({}, model_len, cuts_for_output=True)) for one in counters]
    make, readers = Maker(look.site, identity, Cuts.UNASKED), {**READERS, common.CHAT: _read_chat}
    count, show = partial(_longer, engines), engines[0].show
    counted = [make(api, read, count, show) for api, read in readers.items()]
    known = {"model_len": model_len, "counter": counters[0]}
    server = KIND.server(
        identity, dict.fromkeys(names), *counted, *common.HELPERS, _REPOSITORY, **known
    )
    prefixed = {_PREFIX + path: row for path, row in rows(*counted).items()}
    return unless_disproved(replace(server, routes=prefixed | dict(server.routes)))


def _read_chat(body: JsonObject) -> Job[Prompt]:
    job = chat.read(body)
    if not (job.output and job.output.param == "max_completion_tokens"):
        return job
    misplaced = body.get("max_tokens") != job.output.tokens
    return replace(job, output=replace(job.output, misplaced=misplaced))


def _longer(engines: list[Tokenizing], job: Job[Prompt], caller: Caller) -> PendingCount:
    tallies = [engine.count(job, caller) for engine in engines]

    async def finish() -> Measurement:
        found = [await tally.finish() for tally in tallies]
        longest = max(found, key=lambda one: one.count.longest)
        bills = [one.count.usage_range for one in found]
        either = range(min(one.start for one in bills), max(one.stop for one in bills))
        return replace(longest, count=replace(longest.count, usage_range=either))

    return PendingCount(sum(tally.weight for tally in tallies), finish)


async def _counters(look: Look, cased: LocalTokenizer, names: list[str]) -> list[LocalCounter]:
    """KServe turns a tokenizer's lower-casing on, unless it runs with --disable_lower_case.

    There is one counter for each case that no bill has ruled out.
    """
    lowering = [await asyncio.to_thread(_lower_casing, cased.name)] if cased.keeps_case else []
    by_length = {one.length(_CAPITALS): one for one in (cased, *lowering)}
    for prefix in (_PREFIX, "") if len(by_length) > 1 and look.site.may_run else ():
        billed = await usage_of_test(
            look, names, f"{prefix}/v1/embeddings", {"input": _CAPITALS.text}
        )
        if shown := by_length.get(billed or 0):
            return [LocalCounter(shown)]
    return [LocalCounter(one) for one in (by_length.values() if len(by_length) > 1 else [cased])]


@cache
def _lower_casing(name: str) -> LocalTokenizer:
    return LocalTokenizer(name, do_lower_case=True)


KIND = Kind(
    "kserve",
    "KServe",
    (*READERS, _REPOSITORY.api),
    (":predict", ":explain", "/infer"),
    _signature,
    _table,
)
