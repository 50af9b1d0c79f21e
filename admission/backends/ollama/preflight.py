"""Count on Ollama by the request itself, with cutting off and one token of output.

The model keeps the prompt that the preflight read, so the real request does not read it again.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from admission.backends.calls import CountingCalls, map_bounded
from admission.backends.ollama.lengths import Lengths
from admission.backends.ollama.native import Native
from admission.core.count import Basis, Count
from admission.core.errors import invalid
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import UNLIMITED
from admission.core.server import Measure, Tally

_TOO_LONG = re.compile(r"exceeds? (?:the |maximum |available )*context|exceed_context_size")
_TRUE_SIZE = re.compile(r'n_prompt_tokens\\?":\s*(\d+)')
# Ollama answers these mistakes of a client's with a 500 or a 501.
_CLIENTS_MISTAKE = re.compile(
    r"must be of (?:type|an array)|^template: |invalid format|not support"
)
# A request with only these loads the model, and runs nothing.
_LOADING_FIELDS = ("model", "options", "keep_alive", "shift", "stream")


class _TooLong(Exception):
    def __init__(self, index: int, size: int) -> None:
        self.index = index
        # 0 where the server did not say.
        self.size = size


def preflight(calls: CountingCalls, lengths: Lengths, job: Job[Native], caller: Caller) -> Tally:
    made = _Preflight(calls, lengths, job, caller)
    return Tally(made.weight, made.finish)


class _Preflight:
    def __init__(
        self, calls: CountingCalls, lengths: Lengths, job: Job[Native], caller: Caller
    ) -> None:
        self._calls = calls
        self._lengths = lengths
        self._caller = caller
        prompts = job.prompts
        self._path = prompts[0].path
        # All the prompts share these fields, which are held once and joined to each as it is sent.
        first = _as_preflight(prompts[0])
        self._load = encode({key: first[key] for key in _LOADING_FIELDS if key in first})
        self._num_ctx = _number((first.get("options") or {}).get("num_ctx"))
        own = ({k: v for k, v in p.request.items() if k not in _LOADING_FIELDS} for p in prompts)
        self._inputs = [encode(one | {"truncate": False}) for one in own]
        self.weight = sum(map(len, self._inputs)) + len(self._load) * min(len(prompts) + 1, 9)

    async def finish(self) -> Measure:
        caller, entry = self._caller, await self._lengths.find_model(self._caller)
        load = partial(self._calls.ask, self._path, self._load, caller)
        read_window = await self._lengths.prepare(entry, self._num_ctx, load, caller)
        try:
            counted = await map_bounded(self._count, range(len(self._inputs)))
        except _TooLong as too_long:
            window = await read_window()
            size = too_long.size or await self._size_of(too_long.index)
            # The server's word stands, whatever length was read for it.
            window = window._replace(model_len=min(window.model_len, too_long.size or UNLIMITED))
            count = Count.lower_bound(max(size, window.model_len + 1), too_long.index)
            known = replace(count, basis=Basis.ESTIMATE)
            return Measure(known if size > window.model_len else count, window)
        window = await read_window()
        await self._lengths.check_same_model(entry, caller)
        return Measure(Count.of(counted, Basis.SERVER), window, template=str(entry.get("digest")))

    def _payload(self, own: bytes) -> bytes:
        return own if self._load == b"{}" else self._load[:-1] + b"," + own[1:]

    async def _count(self, index: int) -> int:
        calls = self._calls
        answer = await calls.send(self._path, self._payload(self._inputs[index]), self._caller)
        if answer.status in (400, 500) and _TOO_LONG.search(answer.complaint):
            found = _TRUE_SIZE.search(answer.complaint)
            raise _TooLong(index, int(found[1]) if found else 0)
        if answer.status >= 500 and _CLIENTS_MISTAKE.search(answer.complaint):
            raise invalid(f"The server rejects this request: {answer.complaint[:500]}")
        if answer.status != 200:
            raise calls.blame(self._path, answer, self._caller)
        # Go leaves out a count of 0, which only an empty text to embed can have.
        length = answer.body.get("prompt_eval_count", 0 if self._path == "/api/embed" else None)
        if not isinstance(length, int):
            raise calls.failed(self._path, "answered with no count")
        return length

    async def _size_of(self, index: int) -> int:
        """The size of a prompt that does not fit, to within a token, or 0. It costs a whole window.

        The `context` that /api/generate returns lists the prompt uncut, and then the output.
        """
        own = self._inputs[index]
        if not self._caller.true_size or self._path == "/api/embed":
            return 0
        rendering = self._payload(own[:-1] + b',"_debug_render_only":true}')
        shown = (await self._calls.send(self._path, rendering, self._caller)).body.get(
            "_debug_info"
        )
        if not (isinstance(shown, dict) and shown.get("rendered_template")):
            return 0
        text = encode({"prompt": shown["rendered_template"], "template": "{{ .Prompt }}"})
        answer = await self._calls.send("/api/generate", self._payload(text), self._caller)
        return len(answer.body.get("context") or (0,)) - 1


def _number(value: Any) -> int | None:
    return int(value) if isinstance(value, int | float) and abs(value) < 2**31 else None


def _as_preflight(prompt: Native) -> JsonObject:
    """It keeps the client's options, since any that differed could make the model reload."""
    request = dict(prompt.request)
    if prompt.path != "/api/embed":
        options = {**(request.get("options") or {}), "num_predict": 1}
        request |= {"stream": False, "options": options}
    if _unloads(request.get("keep_alive")):
        del request["keep_alive"]
    return request


def _unloads(keep_alive: Any) -> bool:
    """Whether it is so short that the model could be gone before the real request comes."""
    if isinstance(keep_alive, str):
        return not re.match(r"-.*[1-9]", keep_alive) and not re.search(
            r"[1-9]\d*(?:\.\d*)?(?:s|h|m(?!s))", keep_alive
        )
    return isinstance(keep_alive, int | float) and 0 <= keep_alive < 1


async def show(calls: CountingCalls, job: Job[Native], caller: Caller) -> str:
    (prompt,) = job.prompts
    asked = _as_preflight(prompt) | {"truncate": False, "_debug_render_only": True}
    shown = (await calls.ask(prompt.path, encode(asked), caller)).get("_debug_info")
    if not isinstance(shown, dict):
        raise calls.failed(prompt.path, "did not render the prompt")
    return str(shown.get("rendered_template"))
