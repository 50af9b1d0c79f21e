"""Count by llama.cpp's own template and tokenizer, against the context length of one slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from admission.backends.llamacpp.readers import Call
from admission.core.advice import advice_on_context
from admission.core.count import Basis, Count
from admission.core.endpoint import Measurement, PendingCount
from admission.core.errors import invalid, uncountable
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import UNLIMITED, Window
from admission.counting.calls import CountingCalls, are_ids, map_bounded

_SETTINGS = "default_generation_settings"
# A rendered chat comes back and is sent again, so it is held several times over.
_COPIES_OF_A_CHAT = 6


class _EncodedCall(NamedTuple):
    path: str
    payload: bytes
    images: tuple[str, ...]

    @property
    def weight(self) -> int:
        copies = _COPIES_OF_A_CHAT if self.path == "/apply-template" else 1
        return copies * len(self.payload)


def context_length_in(props: JsonObject) -> int | None:
    """Give the context length of one slot, from the answer of /props."""
    return _positive((props.get(_SETTINGS) or {}).get("n_ctx"))


@dataclass(frozen=True)
class LlamaCounter:
    """Makes the calls that count on one server."""

    calls: CountingCalls
    # The length that the model was trained for.
    trained_len: int = UNLIMITED

    def count(self, prompts: Sequence[Call], caller: Caller) -> PendingCount:
        """Begin to count some prompts."""
        encoded = []
        for prompt in prompts:
            payload = encode(prompt.request)
            caller.expansion_limit.spend(len(payload))
            encoded.append(_EncodedCall(prompt.path, payload, prompt.images))
        weight = sum(call.weight for call in encoded)
        return PendingCount(weight, partial(self._finish, encoded, caller))

    async def ask(self, path: str, payload: bytes, caller: Caller) -> JsonObject:
        """Call a route that runs no model, where a 500 means a body that it cannot read."""
        answer = await self.calls.send(path, payload, caller)
        if answer.status == 500 and answer.complaint:
            raise invalid(f"The server rejects this request: {answer.complaint[:500]}")
        if answer.status != 200:
            raise self.calls.blame(path, answer, caller)
        return answer.body

    async def _finish(self, encoded: list[_EncodedCall], caller: Caller) -> Measurement:
        lengths = await map_bounded(partial(self._length, caller), encoded)
        props, model_len = await self._props(caller)
        window = Window(
            model_len,
            default_output=_positive((props[_SETTINGS].get("params") or {}).get("n_predict")),
            advice=partial(self._advice, _positive(props.get("total_slots")) or 1),
        )
        template = hash(str(props.get("chat_template")))
        return Measurement(Count.of(lengths, Basis.SERVER), window, template=template)

    async def _props(self, caller: Caller) -> tuple[JsonObject, int]:
        """Give /props and the context length. They are asked each time, as a router's differ."""
        path = "/props"
        if caller.model:
            path += f"?model={quote(caller.model, safe='', errors='replace')}"
        props = await self.calls.ask(path, None, caller)
        model_len = context_length_in(props)
        if model_len is None:
            raise self.calls.failed("/props", "answered with no n_ctx")
        return props, model_len

    def _advice(self, slots: int, needed: int) -> str:
        def change(length: int) -> str:
            return f"start llama.cpp with --ctx-size {length * slots} --parallel {slots}"

        return advice_on_context(needed, self.trained_len, change)

    async def _length(self, caller: Caller, call: _EncodedCall) -> int:
        reply = await self.ask(call.path, call.payload, caller)
        if call.path == "/apply-template" and isinstance(reply.get("prompt"), str):
            if call.images:
                return await self._length_with_images(reply["prompt"], call.images, caller)
            # The default would miss the start token of a model that adds one.
            request = {"content": reply.pop("prompt"), "add_special": True}
            if caller.model:
                request = {"model": caller.model, **request}
            reply = await self.ask("/tokenize", encode(request), caller)
        if are_ids(reply.get("tokens")):
            return len(reply["tokens"])
        length = reply.get("input_tokens")
        if not isinstance(length, int):
            raise self.calls.failed(call.path, "answered with no count")
        return length

    async def _length_with_images(self, text: str, images: tuple[str, ...], caller: Caller) -> int:
        """Count a prompt with images, which /tokenize leaves out.

        It is padded with a whole context of one token, so that the server rejects it unrun. The
        error has its exact size.
        """
        props, model_len = await self._props(caller)
        padding = str(props.get("eos_token")) * model_len
        prompt = {"prompt_string": text + padding, "multimodal_data": images}
        request = {"model": caller.model, "prompt": prompt, "n_predict": 0}
        answer = await self.calls.send("/completion", encode(request), caller)
        error = answer.body.get("error")
        padded_size = error.get("n_prompt_tokens") if isinstance(error, dict) else None
        if not isinstance(padded_size, int) or padded_size <= model_len:
            why = f"the server gave no size for its images ({answer.complaint[:200]})"
            raise uncountable("messages", why)
        return padded_size - model_len


def _positive(value: object) -> int | None:
    if isinstance(value, int) and value > 0:
        return value
    return None
