"""llama.cpp's three sorts of counted route: those that generate, embed and rerank."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from admission.apis.reading import in_the_form_of
from admission.apis.skeleton import with_media_as_text
from admission.backends.llamacpp import readers
from admission.backends.llamacpp.counter import LlamaCounter
from admission.backends.llamacpp.messages import as_chat
from admission.backends.llamacpp.readers import Call, Pairs
from admission.core.advice import roomy_length
from admission.core.api import Api
from admission.core.count import Basis, Count
from admission.core.endpoint import Cuts, Endpoint, Identity, Measurement, PendingCount
from admission.core.errors import not_guarded
from admission.core.job import Caller, Job, Reader
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import InputLimit
from admission.core.output import OutputAsk
from admission.counting.calls import CountingCalls

_NEWER_LIMIT = "max_completion_tokens"
_OWN_ROUTES = "input_tokens"
_BATCH_SIZE = re.compile(r"current batch size: (\d+)")
# No batch is smaller.
_LEAST_BATCH = 32
# Between them: halves that would merge if they were joined, and capitals.
_TEST_PAIRS = (("a", "a"), ("Sunday ", "London Paris"), ("Why?", "7 of them"))


@dataclass(frozen=True, slots=True)
class Generation:
    """The prompts of a request that generates."""

    calls: Sequence[Call]
    # Its output limit as an old build reads it. It is None if every build reads it alike.
    output_on_an_old_build: OutputAsk | None


class Readers(NamedTuple):
    """The two ways to read one API."""

    usual: Reader[Call]
    # For a build that has the `input_tokens` routes. It is None if the API has no need of them.
    for_own_route: Reader[Call] | None = None


class GeneratingEndpoint(Endpoint[Generation]):
    """A route that generates. Started with --context-shift, the server cuts and slides."""

    def __init__(
        self,
        api: Api,
        api_readers: Readers,
        identity: Identity,
        counter: LlamaCounter,
        *,
        may_run: bool,
    ) -> None:
        super().__init__(api, identity, Cuts.UNASKED | Cuts.BY_SLIDING)
        self._readers = api_readers
        self._counter = counter
        self._may_run = may_run

    async def prepare(self, caller: Caller) -> None:
        if self._readers.for_own_route:
            ask = partial(self._ask_about_own_routes, caller.for_a_test())
            await self.identity.kept.learn(_OWN_ROUTES, ask)

    async def _ask_about_own_routes(self, caller: Caller) -> str | None:
        """It gives None for an answer that shows nothing, such as a 401, so as to try again."""
        request = encode({"messages": [{"role": "user", "content": "Hi"}]})
        answer = await self._counter.calls.send(readers.CHAT_TOKENS, request, caller)
        if isinstance(answer.body.get("input_tokens"), int):
            return "on"
        return "off" if answer.status in (200, 404, 405) else None

    @property
    def _has_own_routes(self) -> bool:
        return bool(self.identity.kept.get(_OWN_ROUTES) == "on")

    def read(self, body: JsonObject) -> Job[Generation]:
        if self._readers.for_own_route and self._has_own_routes:
            job = self._readers.for_own_route(body)
        else:
            job = self._readers.usual(body)
        old_output = None
        if job.output and _NEWER_LIMIT in job.output.fields and self._may_run:
            old_output = readers.output_on_an_old_build(body, job.output)
        return job.with_prompts([Generation(job.prompts, old_output)])

    def count(self, job: Job[Generation], caller: Caller) -> PendingCount:
        (generation,) = job.prompts
        pending = self._counter.count(generation.calls, caller)
        finish = partial(self._finish, pending, generation.output_on_an_old_build, caller)
        return PendingCount(pending.weight, finish)

    async def show(self, job: Job[Generation], caller: Caller) -> str:
        (call,) = job.prompts[0].calls
        if call.path == "/tokenize":
            return str(call.request["content"])
        chat = self._as_chat(call)
        chat = chat | {"messages": with_media_as_text(chat["messages"])}
        reply = await self._counter.ask("/apply-template", encode(chat), caller)
        return str(reply.get("prompt"))

    def _as_chat(self, call: Call) -> JsonObject:
        """Restate a skeleton for /apply-template, the only route that shows a prompt."""
        if call.path == readers.RESPONSES_TOKENS:
            return readers.read_responses(call.request).prompts[0].request
        if call.path == readers.MESSAGES_TOKENS:
            with in_the_form_of("Messages", "messages"):
                return as_chat(call.request, is_later_build=self._has_own_routes)
        return call.request

    async def _finish(
        self, pending: PendingCount, old_output: OutputAsk | None, caller: Caller
    ) -> Measurement:
        measurement = await pending.finish()
        count = measurement.count
        # Of a list of prompts, the server reports the usage of any one.
        count = replace(count, usage_range=range(min(count.prompts), count.total + 1))
        measurement = replace(measurement, count=count)
        if old_output is None:
            return measurement
        ask = partial(self._ask_which_limit_wins, str(caller.model), caller.for_a_test())
        if await self.identity.kept.learn("limit", ask) == _NEWER_LIMIT:
            return measurement
        return replace(measurement, output=old_output)

    async def _ask_which_limit_wins(self, model: str, caller: Caller) -> str:
        """Generate a token or two. Older builds ignore the newer field, and none says so."""
        request = {
            "model": model,
            "prompt": "a",
            _NEWER_LIMIT: 1,
            "max_tokens": 2,
            "ignore_eos": True,
        }
        reply = await self._counter.calls.ask("/completion", encode(request), caller)
        return _NEWER_LIMIT if reply.get("tokens_predicted") == 1 else "max_tokens"


class EmbeddingEndpoint(Endpoint[Call]):
    """A route that embeds."""

    needs_skeletons = False

    def __init__(self, api: Api, identity: Identity, counter: LlamaCounter) -> None:
        super().__init__(api, identity, Cuts.UNASKED)
        self._counter = counter

    def read(self, body: JsonObject) -> Job[Call]:
        return readers.read_embeddings(body)

    def count(self, job: Job[Call], caller: Caller) -> PendingCount:
        pending = self._counter.count(job.prompts, caller)
        return PendingCount(pending.weight, partial(self._finish, pending, caller))

    async def _finish(self, pending: PendingCount, caller: Caller) -> Measurement:
        measurement = await pending.finish()
        return await _within_a_batch(measurement, self.identity, self._counter.calls, caller)


class RerankEndpoint(Endpoint[Pairs]):
    """A route that reranks. Each prompt is the query, a document, and some tokens around them."""

    needs_skeletons = False

    def __init__(self, api: Api, identity: Identity, counter: LlamaCounter) -> None:
        super().__init__(api, identity, Cuts.UNASKED)
        self._counter = counter

    def read(self, body: JsonObject) -> Job[Pairs]:
        return readers.read_rerank(body)

    def count(self, job: Job[Pairs], caller: Caller) -> PendingCount:
        (pairs,) = job.prompts
        pending = self._counter.count(pairs.calls(caller.model), caller)
        return PendingCount(pending.weight, partial(self._finish, pending, caller))

    async def _finish(self, pending: PendingCount, caller: Caller) -> Measurement:
        tester = replace(caller.for_a_test(), model=caller.model)
        ask = partial(self._ask_pair_tokens, tester)
        pair_tokens = await self.identity.facts.learn(("pair", caller.model), ask)
        if pair_tokens is None:
            why = "The server does not rerank, or joins a pair in an unknown way. "
            raise not_guarded(caller.path, why)
        measurement = await pending.finish()
        query, *documents = measurement.count.prompts
        lengths = [query + document + pair_tokens for document in documents]
        measurement = replace(measurement, count=Count.of(lengths, Basis.SERVER))
        return await _within_a_batch(measurement, self.identity, self._counter.calls, caller)

    async def _ask_pair_tokens(self, caller: Caller) -> int | None:
        """Give the tokens around a pair, if the usage of every test pair shows the same."""
        calls = self._counter.calls
        differences: set[int] = set()
        for query, document in _TEST_PAIRS:
            request = {"model": caller.model, "query": query, "documents": [document]}
            answer = await calls.send("/rerank", encode(request), caller)
            if answer.status in (404, 501):
                return None
            if answer.status != 200:
                raise calls.blame("/rerank", answer, caller)
            usage = (answer.body.get("usage") or {}).get("prompt_tokens", 0)
            halves = self._counter.count(Pairs(query, [document]).calls(caller.model), caller)
            differences.add(usage - (await halves.finish()).count.total)
        if len(differences) > 1 or min(differences) < 0:
            return None
        return min(differences)


async def _within_a_batch(
    measurement: Measurement, identity: Identity, calls: CountingCalls, caller: Caller
) -> Measurement:
    """Limit a prompt to one batch, which most models that embed or rerank need it to fit in."""
    key = "batch", caller.model

    async def ask_batch_size() -> int:
        """No page gives it, but the error for an input that is too long does. 0 is no limit."""
        request = {"model": caller.model, "input": [1] * (measurement.window.model_len - 1)}
        answer = await calls.send("/v1/embeddings", encode(request), caller)
        if named := _BATCH_SIZE.search(answer.complaint):
            return int(named[1])
        if answer.status == 200:
            # That ran a whole context, which is too costly to repeat. If the batch shrinks, the
            # server rejects a long input by itself.
            identity.kept.put(key, True)
        return 0

    takes_a_whole_context = identity.kept.get(key)
    if takes_a_whole_context or measurement.count.longest <= _LEAST_BATCH:
        return measurement
    batch_size = await identity.facts.learn(key, ask_batch_size)
    if not batch_size:
        return measurement
    limit = InputLimit(batch_size, "the server's batch size")
    window = measurement.window._replace(input_limit=limit, advice=_advice_on_batch)
    return replace(measurement, window=window)


def _advice_on_batch(needed: int) -> str:
    size = roomy_length(needed)
    return f"For a longer input, start llama.cpp with --ubatch-size {size} --batch-size {size}."
