"""Count by llama.cpp's own template and tokenizer, against the length of one slot."""

import re
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import quote

from admission.apis.reading import in_the_form_of
from admission.apis.skeleton import with_media_as_text
from admission.backends.llamacpp.messages import as_chat
from admission.backends.llamacpp.readers import Call, Pairs
from admission.core.count import Basis, Count
from admission.core.errors import Unguardable, invalid, uncountable
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import UNLIMITED, Window
from admission.core.server import Identity, Measurement, PendingCount
from admission.counting.calls import CountingCalls, are_ids, map_bounded

SETTINGS = "default_generation_settings"
_BATCH_SIZE = re.compile(r"current batch size: (\d+)")
# No batch is smaller.
_LEAST_BATCH = 32
# Between them: halves that would merge if they were joined, and capitals.
_PAIRS = (("a", "a"), ("Sunday ", "London Paris"), ("Why?", "7 of them"))


@dataclass(frozen=True)
class Counting:
    calls: CountingCalls
    identity: Identity
    # The length that the model was trained for.
    trained: int = UNLIMITED

    def count(self, job: Job[Call], caller: Caller) -> PendingCount:
        queries = [
            (one.path, caller.allowance.spent_on(encode(one.request)), one.images)
            for one in job.prompts
        ]
        # A list of prompts that generate is billed by one of them alone.
        billed_by_one = len(queries) > 1 and job.output is not None

        async def finish() -> Measurement:
            lengths = await map_bounded(partial(self._length, caller), queries)
            counted = Count.of(lengths, Basis.SERVER)
            if billed_by_one:
                counted = replace(counted, usage_range=range(min(lengths), counted.total + 1))
            return await self._measured(counted, caller)

        # A rendered prompt comes back, and is sent again.
        return PendingCount(
            sum(len(one) * (1 if to == "/tokenize" else 6) for to, one, _ in queries), finish
        )

    def count_embeddings(self, job: Job[Call], caller: Caller) -> PendingCount:
        tally = self.count(job, caller)

        async def finish() -> Measurement:
            return await self._within_a_batch(await tally.finish(), caller)

        return PendingCount(tally.weight, finish)

    def count_pairs(self, job: Job[Pairs], caller: Caller) -> PendingCount:
        (pairs,) = job.prompts
        ask = partial(self._ask_pair, caller.model)
        around = self.identity.facts.know(("pair", caller.model), ask)
        if around is None:
            raise Unguardable("The server does not rerank, or joins a pair in an unknown way. ")
        tally = self.count(job.of(pairs.calls(caller.model)), caller)

        async def finish() -> Measurement:
            measure = await tally.finish()
            query, *documents = measure.count.prompts
            count = Count.of([query + one + around for one in documents], Basis.SERVER)
            return await self._within_a_batch(replace(measure, count=count), caller)

        return PendingCount(tally.weight, finish)

    async def show(self, job: Job[Call], caller: Caller) -> str:
        (prompt,) = job.prompts
        if prompt.path == "/tokenize":
            return str(prompt.request["content"])
        with in_the_form_of("Messages", "messages"):
            chat = prompt.request if prompt.path == "/apply-template" else as_chat(prompt.request)
        chat = chat | {"messages": with_media_as_text(chat["messages"])}
        return str((await self._ask("/apply-template", encode(chat), caller)).get("prompt"))

    async def _props(self, caller: Caller) -> tuple[JsonObject, int]:
        """They are asked for each time, since a router has them for each model."""
        model = caller.model
        path = f"/props?model={quote(model, safe='', errors='replace')}" if model else "/props"
        props = await self.calls.ask(path, None, caller)
        if not isinstance(length := (props.get(SETTINGS) or {}).get("n_ctx"), int) or length < 1:
            raise self.calls.failed("/props", "answered with no n_ctx")
        return props, length

    async def _measured(self, count: Count, caller: Caller) -> Measurement:
        props, length = await self._props(caller)
        default = (props[SETTINGS].get("params") or {}).get("n_predict")
        default = default if isinstance(default, int) and default > 0 else None
        window = Window(
            length, default_output=default, advice=partial(self._advice, props.get("total_slots"))
        )
        return Measurement(count, window, template=hash(str(props.get("chat_template"))))

    def _advice(self, slots: object, needed: int) -> str:
        if needed > self.trained:
            return f"The model was trained for {self.trained} tokens, so no setting would do."
        slots = slots if isinstance(slots, int) else 1
        flags = f"--ctx-size {needed * slots} --parallel {slots}"
        return f"For a longer context, start llama.cpp with {flags} (more allows a longer answer)."

    async def _within_a_batch(self, measure: Measurement, caller: Caller) -> Measurement:
        """Most models that embed or rerank take an input in one batch. No page gives its size."""

        async def ask() -> int:
            longest = {"model": caller.model, "input": [1] * (measure.window.model_len - 1)}
            answer = await self.calls.send("/v1/embeddings", encode(longest), caller)
            found = _BATCH_SIZE.search(answer.complaint)
            if found:
                return int(found[1])
            if answer.status == 200:
                # That ran a whole context, which is too costly to repeat. If the batch shrinks,
                # the server rejects a long input by itself.
                self.identity.kept.put(key, True)
            return 0

        key = "batch", caller.model
        if measure.count.longest <= _LEAST_BATCH or self.identity.kept.get(key):
            return measure
        batch = await self.identity.facts.learn(key, ask)
        if not batch:
            return measure
        advice = (
            "For a longer input, start llama.cpp with --ubatch-size {0} --batch-size {0}.".format
        )
        window = measure.window._replace(
            input_len=(batch, "the server's batch size"), advice=advice
        )
        return replace(measure, window=window)

    async def _ask_pair(self, model: str | None, caller: Caller) -> int | None:
        """The tokens around a pair, if every bill gives the same."""
        around = set()
        for query, document in _PAIRS:
            asked = encode({"model": model, "query": query, "documents": [document]})
            answer = await self.calls.send("/rerank", asked, caller)
            if answer.status in (404, 501):
                return None
            if answer.status != 200:
                raise self.calls.blame("/rerank", answer, caller)
            job = Job(Pairs(query, [document]).calls(model), "")
            counted = (await self.count(job, replace(caller, model=model)).finish()).count.total
            around.add((answer.body.get("usage") or {}).get("prompt_tokens", 0) - counted)
        return min(around) if len(around) == 1 and min(around) >= 0 else None

    async def _length(self, caller: Caller, query: tuple[str, bytes, tuple[str, ...]]) -> int:
        path, payload, images = query
        reply = await self._ask(path, payload, caller)
        if path == "/apply-template" and isinstance(reply.get("prompt"), str):
            if images:
                return await self._length_with_images(reply["prompt"], images, caller)
            # The default would miss the start token of a model that adds one.
            rendered = {"content": reply.pop("prompt"), "add_special": True}
            named = {"model": caller.model} if caller.model else {}
            reply = await self._ask("/tokenize", encode(named | rendered), caller)
        length = len(ids) if are_ids(ids := reply.get("tokens")) else reply.get("input_tokens")
        if not isinstance(length, int):
            raise self.calls.failed(path, "answered with no count")
        return length

    async def _length_with_images(self, text: str, images: tuple[str, ...], caller: Caller) -> int:
        """/tokenize leaves images out. A prompt that is padded to overflow gets its exact size."""
        props, length = await self._props(caller)
        prompt = {
            "prompt_string": text + str(props.get("eos_token")) * length,
            "multimodal_data": images,
        }
        asked = encode({"model": caller.model, "prompt": prompt, "n_predict": 0})
        answer = await self.calls.send("/completion", asked, caller)
        error = answer.body.get("error")
        if (
            not isinstance(size := isinstance(error, dict) and error.get("n_prompt_tokens"), int)
            or size <= length
        ):
            raise uncountable(
                "messages", f"the server gave no size for its images ({answer.complaint[:200]})"
            )
        return size - length

    async def _ask(self, path: str, payload: bytes, caller: Caller) -> JsonObject:
        answer = await self.calls.send(path, payload, caller)
        if answer.status == 500 and answer.complaint:
            # These routes run no model. This is how they answer a body that they cannot read.
            raise invalid(f"The server rejects this request: {answer.complaint[:500]}")
        if answer.status != 200:
            raise self.calls.blame(path, answer, caller)
        return answer.body
