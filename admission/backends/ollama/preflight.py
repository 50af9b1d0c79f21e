"""Count on Ollama by the request itself, with cutting off and one token of output.

The model keeps the prompt that the preflight read, so the real request does not read it again.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from admission.backends.ollama import embeddings
from admission.backends.ollama.models import LEAST_FOR_VISION, Models, advice_on_length
from admission.backends.ollama.native import Native, as_preflight
from admission.backends.ollama.rendering import rendered_in
from admission.backends.ollama.sizing import size_of
from admission.core.count import Basis, Count
from admission.core.endpoint import Measurement
from admission.core.errors import count_failed, invalid
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import InputLimit, Window
from admission.counting.calls import map_bounded

_TOO_LONG = re.compile(
    r"exceeds? (?:the |model's |maximum |available )*context|exceed_context_size"
)
# From 0.30 the error has the sizes, in the words of whichever engine runs the model.
_TRUE_SIZE = re.compile(r'(?:n_prompt_tokens\\?":\s*|input (?:length )?\()(\d+)')
# Ollama answers these mistakes of a client's with a 500 or a 501.
_CLIENTS_MISTAKE = re.compile(
    r"must be of (?:type|an array)|^template: |invalid format|not support|image"
)
# A request with only these loads the model, and runs nothing.
_LOADING_FIELDS = ("model", "options", "keep_alive", "shift", "stream")
# When it drops messages, Ollama may take an image for this many tokens.
_GUESS_PER_IMAGE = 768
_ENDS_ON_A_LINE_BREAK = re.compile(r"[a-z]\n")
_RENDER = b'"_debug_render_only":true'


class _TooLong(Exception):
    def __init__(self, index: int, complaint: str) -> None:
        self.index = index
        # It is 0 where the server did not say.
        self.size = int(found[1]) if (found := _TRUE_SIZE.search(complaint)) else 0


class Preflight:
    def __init__(self, models: Models, job: Job[Native], caller: Caller) -> None:
        self._models, self._calls, self._caller = models, models.calls, caller
        first = as_preflight(job.prompts[0])
        self._about = replace(job.prompts[0], request={})
        self._path = self._about.path
        # All the prompts share these fields, which are held once and joined to each as it is sent.
        self._load = encode({key: first[key] for key in _LOADING_FIELDS if key in first})
        options = first.get("options") or {}
        self._num_ctx, self._num_batch = (_number(options.get(k)) for k in ("num_ctx", "num_batch"))
        self._think, self._has_format = first.get("think"), bool(first.get("format"))
        self._inputs = [
            encode({k: v for k, v in one.request.items() if k not in (*_LOADING_FIELDS, "think")})
            for one in (
                replace(one, request=one.request | {"truncate": False}) for one in job.prompts
            )
        ]
        self.weight = sum(map(len, self._inputs)) + len(self._load) * min(len(self._inputs) + 1, 9)
        caller.allowance.spend(len(self._load) * len(self._inputs))

    async def run(self) -> Measurement:
        caller, models = self._caller, self._models
        self._model = model = await models.find(caller)
        load = partial(self._calls.ask, self._path, self._load, caller)
        async with models.turn(caller) as turn:
            read_window = models.prepare(model, self._num_ctx, load, caller, self._about.is_native)
            try:
                replies = await map_bounded(self._count, range(len(self._inputs)))
            except _TooLong as too_long:
                return await self._overflow(too_long, await read_window())
            window = await read_window()
            if self._path != "/api/embed":
                turn.keep_for(replies[0])
        await models.check_same(model, caller)
        count = Count.of([reply["prompt_eval_count"] for reply in replies], Basis.SERVER)
        if self._thinks_first:
            # It prompts the model again, with its reasoning, and reports that longer prompt.
            count = replace(
                count, usage_range=range(count.total, max(window.model_len, count.total) + 1)
            )
            window = window._replace(generates_twice=True)
        if await self._drops_messages(window):
            window = _lowered(window, count.total, self._about.images)
        answer = self._about.answer and self._about.answer(replies, caller.model)
        return Measurement(count, window, template=model.digest, answer=answer)

    @property
    def _thinks_first(self) -> bool:
        can_think = "thinking" in self._model.capabilities and self._think is not False
        return self._path == "/api/chat" and self._has_format and can_think

    def _payload(self, own: bytes, *more: bytes) -> bytes:
        """Of two fields with one name, Ollama takes the later."""
        thinks = self._think is not None and self._about.passes_think(self._think, self._model)
        think = [b'"think":' + encode(self._think)] if thinks else []
        return b"{%s}" % b",".join(filter(None, (self._load[1:-1], own[1:-1], *think, *more)))

    async def _count(self, index: int) -> JsonObject:
        """A model that attends to a sliding window cannot step back in its cache, so after a whole
        preflight it would read the prompt again. Its preflight leaves out the last line break.
        """
        own, about = self._inputs[index], self._about
        if self._model.reads_again and about.path != "/api/embed" and not about.images:
            text = await self._rendered(own)
            if _ENDS_ON_A_LINE_BREAK.match(text[-2:]) and await self._line_break_is_a_token():
                with suppress(_TooLong):
                    reply = await self._run_raw(text[:-1])
                    return reply | {"prompt_eval_count": reply["prompt_eval_count"] + 1}
        return await self._run(self._path, self._payload(own), index)

    async def _line_break_is_a_token(self) -> bool:
        async def ask() -> list[int]:
            return [(await self._run_raw(text))["prompt_eval_count"] for text in ("a", "a\n")]

        without, whole = await self._models.facts.learn(("break", self._model.digest), ask)
        return whole == without + 1

    async def _run_raw(self, text: str) -> JsonObject:
        asked = encode({"prompt": text, "raw": True, "truncate": False})
        return await self._run("/api/generate", b"%s,%s" % (self._load[:-1], asked[1:]))

    async def _run(self, path: str, payload: bytes, index: int = 0) -> JsonObject:
        calls = self._calls
        answer = await calls.send(path, payload, self._caller)
        said = answer.complaint[:500]
        if answer.status in (400, 500) and _TOO_LONG.search(said):
            raise _TooLong(index, said)
        if answer.status >= 500 and _CLIENTS_MISTAKE.search(said):
            raise invalid(f"The server rejects this request: {said}")
        if answer.status == 500:
            # Only the error of a request with no prompt is sure to be fit for the log.
            loading = await calls.send(path, self._load, self._caller)
            if loading.status == 500:
                raise count_failed(f"the model does not load: {loading.complaint[:500]}")
        if answer.status != 200:
            raise calls.blame(path, answer, self._caller)
        # Go leaves out a count of 0, which only an empty text to embed can have.
        reply = embeddings.packed(answer.body) if path == "/api/embed" else answer.body
        if not isinstance(reply.get("prompt_eval_count"), int):
            raise calls.failed(path, "answered with no count")
        return reply

    async def _overflow(self, too_long: _TooLong, window: Window) -> Measurement:
        size, own = too_long.size, self._inputs[too_long.index]
        if size:  # the server's word stands, whatever length was read for it
            window = window._replace(model_len=min(window.model_len, size))
        elif self._path != "/api/embed":
            text = await self._rendered(own)
            size = await size_of(text, own, self._load, self._models, self._model, self._caller)
        if size < window.model_len:
            return self._unmeasured(too_long.index, window)
        return Measurement(
            replace(Count.lower_bound(size, too_long.index), basis=Basis.SERVER), window
        )

    def _unmeasured(self, index: int, window: Window) -> Measurement:
        """With no size to go by, the advice errs high: a token has at least one byte."""
        model, fits, names = self._model, window.model_len, ["num_ctx"]
        enough = min(2 * fits if self._about.images else len(self._inputs[index]), model.trained)
        if batch := self._path == "/api/embed" and model.num_batch:
            names += ["num_batch"]
            # The server has one error for both limits.
            if (batch := self._num_batch or batch) < fits:
                fits, window = (
                    batch,
                    window._replace(input_limit=InputLimit(batch, "the model's num_batch")),
                )

        def advise(needed: int) -> str:
            return advice_on_length(model, self._about.is_native, max(needed, enough), names)

        return Measurement(Count.lower_bound(fits + 1, index), window._replace(advice=advise))

    async def _rendered(self, own: bytes, *more: bytes) -> str:
        answer = await self._calls.send(
            self._path, self._payload(own, _RENDER, *more), self._caller
        )
        return rendered_in(answer.body) or ""

    async def _drops_messages(self, window: Window) -> bool:
        """It drops them by a guess at each image, and by a length that it then raises to run."""
        is_raised = "vision" in self._model.capabilities and window.model_len <= LEAST_FOR_VISION
        if self._about.is_native or self._path == "/api/embed":
            return False  # the request goes on with `truncate: false`
        if not (self._about.images or is_raised):
            return False
        (own,) = self._inputs
        return await self._rendered(own) != await self._rendered(own, b'"truncate":true')


def _lowered(window: Window, tokens: int, images: int) -> Window:
    guessed, advise = _GUESS_PER_IMAGE * images, window.advice
    name = "Ollama would drop old messages" + (
        f", taking an image for {_GUESS_PER_IMAGE}" if images else ""
    )
    fits = max(min(window.model_len - guessed, tokens - 1), 1)
    return window._replace(
        input_limit=InputLimit(fits, name), advice=advise and (lambda size: advise(size + guessed))
    )


def _number(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and abs(value) < 2**31 else None
