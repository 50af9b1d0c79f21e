"""Count on Ollama with a *preflight*: a trial run of the request itself.

Ollama has no route that counts. So the proxy first sends it the request with `truncate: false`,
no stream, and only one token of output (`as_preflight`). Then one of two things happens:

    It answers    The reply's `prompt_eval_count` is the count. The model keeps the prompt in its
                  cache, so the real request that follows does not read it again.
    It rejects    The prompt is too long. Newer releases give its size in the error, and for older
                  ones sizing.py finds that out.

The context length is read after the trial run, since only a loaded model has one (models.py).
Preflights for one model take turns, so that none empties the cache for another (turns.py).
For an embedding the trial run is the whole work, so its result is the answer, on every route but
the old /api/embeddings (embeddings.py). Many texts are first tried together (batches.py).
For a model that could not reuse its cache otherwise, the trial run stops one token short
(`_run_all_but_the_last_token`).
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from admission.backends.ollama.batches import as_estimate, batches_of, run_batches
from admission.backends.ollama.models import LEAST_FOR_VISION, Models, advice_on_length
from admission.backends.ollama.native import Native, as_preflight
from admission.backends.ollama.runner import Runner, TooLong
from admission.backends.ollama.sizing import size_of
from admission.core.count import Basis, Count
from admission.core.endpoint import Measurement
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, encode, merged
from admission.core.limits import UNLIMITED, InputLimit, Window
from admission.counting.calls import CALLS_AT_ONCE, map_bounded

# A request with only these loads the model, and runs nothing.
_LOADING_FIELDS = ("model", "options", "keep_alive", "shift", "stream")
# When it drops messages, Ollama may take an image for this many tokens.
_GUESS_PER_IMAGE = 768
_ENDS_ON_A_LINE_BREAK = re.compile(r"[a-z]\n")
_CUTTING_ON = encode({"truncate": True})


class Preflight:
    """The trial run of one request. It keeps the request only as bytes."""

    def __init__(self, models: Models, job: Job[Native], caller: Caller) -> None:
        self._models = models
        self._caller = caller
        # The prompts of one request differ only in their text, so the first stands for all.
        self._native = replace(job.prompts[0], request={})
        first = as_preflight(job.prompts[0])
        options = first.get("options") or {}
        self._num_ctx = _whole_number(options.get("num_ctx"))
        self._num_batch = _whole_number(options.get("num_batch"))
        self._think = first.get("think")
        self._has_format = bool(first.get("format"))

        # These are held once, and joined to each prompt as it is sent.
        self._loading_fields = encode({key: first[key] for key in _LOADING_FIELDS if key in first})
        self._prompts = [_own_fields(prompt) for prompt in job.prompts]
        self._batches = batches_of(job.prompts, caller)
        caller.expansion_limit.spend(len(self._loading_fields) * len(self._prompts))

    @property
    def weight(self) -> int:
        """The bytes of memory that it holds."""
        copies = 1 + min(len(self._prompts), CALLS_AT_ONCE)
        texts = sum(map(len, self._prompts)) + sum(len(batch.texts) for batch in self._batches)
        return texts + copies * len(self._loading_fields)

    async def run(self) -> Measurement:
        """Make the trial run, and read the context length that it ran with."""
        caller = self._caller
        model = await self._models.find(caller)
        runner = Runner(self._models, model, self._native.path, self._loading_fields, caller)
        if self._think is not None and self._native.passes_think(self._think, model):
            runner = replace(runner, further_fields=encode({"think": self._think}))

        async with self._models.turn(caller) as turn:
            read_window = self._models.expect_run(
                model, self._num_ctx, runner.load, caller, has_options=self._native.is_native
            )
            try:
                replies = await run_batches(runner, self._batches)
                ran_in_batches = bool(replies)
                if not ran_in_batches:
                    indexes = range(len(self._prompts))
                    replies = await map_bounded(partial(self._run_one, runner), indexes)
            except TooLong as too_long:
                return await self._measure_too_long(runner, too_long, await read_window())
            window = await read_window()
            if not self._native.embeds:
                turn.hold_as_long_as(replies[0])
        await self._models.check_same(model, caller)
        measurement = await self._measure(runner, replies, window)
        if ran_in_batches:
            longest_input = min(window.longest_input, caller.least_limit)
            return replace(measurement, count=as_estimate(measurement.count, longest_input))
        return measurement

    async def _run_one(self, runner: Runner, index: int) -> JsonObject:
        prompt = self._prompts[index]
        is_plain_text = not self._native.embeds and not self._native.images
        if runner.model.cannot_step_back and is_plain_text:
            reply = await _run_all_but_the_last_token(runner, prompt)
            if reply:
                return reply
        return await runner.run(prompt, index)

    async def _measure(
        self, runner: Runner, replies: Sequence[JsonObject], window: Window
    ) -> Measurement:
        """Make the measurement of a request whose trial run was answered."""
        count = Count.of([reply["prompt_eval_count"] for reply in replies], Basis.SERVER)
        if self._thinks_then_answers(runner):
            # It prompts the model again, with its reasoning, and reports that longer prompt.
            most = max(window.model_len, count.total)
            count = replace(count, usage_range=range(count.total, most + 1))
            window = window._replace(generates_twice=True)
        if await self._would_drop_messages(runner, window):
            window = _below_where_it_drops(window, count.total, self._native.images)
        answer = None
        if self._native.make_answer:
            answer = self._native.make_answer(replies, self._caller.model)
        return Measurement(count, window, template=runner.model.digest, answer=answer)

    def _thinks_then_answers(self, runner: Runner) -> bool:
        """Whether Ollama runs the model twice, as it does for a thinking model and a `format`."""
        will_think = "thinking" in runner.model.capabilities and self._think is not False
        return self._native.path == "/api/chat" and self._has_format and will_think

    async def _would_drop_messages(self, runner: Runner, window: Window) -> bool:
        """Whether Ollama would drop old messages from a chat that in truth fits.

        It decides by a guess at each image, and by a context length that it then raises to run.
        """
        if self._native.is_native or self._native.embeds:
            return False  # the real request goes on with `truncate: false` too
        can_see = "vision" in runner.model.capabilities
        length_was_raised = can_see and window.model_len <= LEAST_FOR_VISION
        if not (self._native.images or length_was_raised):
            return False
        (prompt,) = self._prompts
        return await runner.render(prompt) != await runner.render(merged(prompt, _CUTTING_ON))

    async def _measure_too_long(
        self, runner: Runner, too_long: TooLong, window: Window
    ) -> Measurement:
        """Make the measurement of a request whose trial run was rejected."""
        size = too_long.size
        if size:
            # The server's word stands, whatever length was read for it.
            window = window._replace(model_len=min(window.model_len, size))
        elif not self._native.embeds:
            size = await size_of(self._prompts[too_long.index], runner)
        if size < window.model_len:
            return self._measure_with_no_size(runner, too_long.index, window)
        # This prompt's size is known exactly. Those before it were not noted, and stand as 0.
        sizes = [0] * too_long.index + [size]
        count = replace(Count.of(sizes, Basis.SERVER), usage_range=range(size, UNLIMITED))
        return Measurement(count, window)

    def _measure_with_no_size(self, runner: Runner, index: int, window: Window) -> Measurement:
        """All that is known is that the prompt does not fit."""
        model, caller, has_options = runner.model, self._caller, self._native.is_native
        # The advice errs high: a token has at least one byte.
        surely_enough = 2 * window.model_len if self._native.images else len(self._prompts[index])
        surely_enough = min(surely_enough, model.trained_len)
        options_to_raise = ["num_ctx"]
        if self._native.embeds and model.num_batch:
            # The server has one error for both limits.
            options_to_raise.append("num_batch")
            batch_size = self._num_batch or model.num_batch
            if batch_size < window.model_len:
                limit = InputLimit(batch_size, "the model's num_batch")
                window = window._replace(input_limit=limit)

        def advice(needed: int) -> str:
            needed = max(needed, surely_enough)
            return advice_on_length(model, caller, has_options, needed, options_to_raise)

        count = Count.lower_bound(window.longest_input + 1, index)
        return Measurement(count, window._replace(advice=advice))


def _own_fields(prompt: Native) -> bytes:
    """Encode the fields that are one prompt's own, with `truncate: false`."""
    shared = (*_LOADING_FIELDS, "think")
    own = {key: value for key, value in prompt.request.items() if key not in shared}
    return encode(own | {"truncate": False})


async def _run_all_but_the_last_token(runner: Runner, prompt: bytes) -> JsonObject | None:
    """Make a trial run that leaves out the prompt's last line break, or give None if it cannot.

    A model that attends to a sliding window cannot step back in its cache. After a trial run of
    the whole prompt, the real request would have to read it all again.
    """
    text = await runner.render(prompt)
    if not _ENDS_ON_A_LINE_BREAK.match(text[-2:]) or not await _line_break_is_a_token(runner):
        return None
    try:
        reply = await runner.run_text(text[:-1])
    except TooLong:
        return None  # the whole prompt is run, so that the error is about that
    return reply | {"prompt_eval_count": reply["prompt_eval_count"] + 1}


async def _line_break_is_a_token(runner: Runner) -> bool:
    async def tokens_in_a_line_break() -> int:
        without = await runner.run_text("a")
        with_break = await runner.run_text("a\n")
        return int(with_break["prompt_eval_count"] - without["prompt_eval_count"])

    key = "line break", runner.model.digest
    return await runner.models.facts.learn(key, tokens_in_a_line_break) == 1


def _below_where_it_drops(window: Window, tokens: int, images: int) -> Window:
    """Lower a window so that a prompt of so many tokens and images is refused."""
    guessed = _GUESS_PER_IMAGE * images
    name = "Ollama would drop old messages"
    if images:
        name += f", taking an image for {_GUESS_PER_IMAGE}"
    fits = max(min(window.model_len - guessed, tokens - 1), 1)

    def advice(needed: int) -> str:
        return window.advice(needed + guessed) if window.advice else ""

    return window._replace(input_limit=InputLimit(fits, name), advice=advice)


def _whole_number(value: Any) -> int | None:
    if isinstance(value, int | float) and abs(value) < 2**31:
        return int(value)
    return None
