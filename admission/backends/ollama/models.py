"""Ollama's models, and the context length that each request will run with.

A request's own `num_ctx` comes first, then the Modelfile's, and then the server's default. No route
gives that default. It shows only in /api/ps, once a request with no length of its own has loaded
the model.
"""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from admission.backends.ollama.turns import Turn, Turns
from admission.backends.probe import Site, Version
from admission.core.advice import advice_on_context
from admission.core.errors import not_ready, uncountable
from admission.core.facts import LASTING, Facts
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import UNLIMITED, Window
from admission.counting.calls import CountingCalls

# Has a model loaded, with the options of the request in hand.
Load = Callable[[], Awaitable[object]]

# Ollama raises a shorter context to these.
_LEAST_CONTEXT = 4
LEAST_FOR_VISION = 2048
_DEFAULT_PARTS = re.compile(r"^(?:https?://)?(?:registry\.ollama\.ai/)?(?:library/)?")
_PARAMETER = re.compile(r"(?m)^(num_ctx|num_predict|num_batch)\s+([1-9]\d*)\s*$")
_MOST_READINGS = 4
# How the User-Agent of the `ollama` command begins. Its libraries have other names.
_OLLAMA_COMMAND = "ollama/"
_LLAMA_CPP_FROM = (0, 30)
_EMBEDDING_BATCH = 2048
# Only a model that pools by its last token can take an input in several batches.
_POOLS_LAST = 3


@dataclass(frozen=True)
class Model:
    """What /api/show says of a model."""

    # It changes with the Modelfile.
    digest: str | None
    # The context length that it was trained for.
    trained_len: int
    num_ctx: int | None
    num_predict: int | None
    capabilities: tuple[str, ...]
    details: Any
    # It cannot reuse its cache for the very prompt that it has just read.
    cannot_step_back: bool
    # The most that it embeds, if an input must fit in one batch and the request sets no other.
    num_batch: int | None

    def length_for(self, num_ctx: int) -> int:
        """Give the context length that it runs with, when it is asked for `num_ctx`."""
        least = LEAST_FOR_VISION if "vision" in self.capabilities else _LEAST_CONTEXT
        return min(max(num_ctx, least), self.trained_len)


class Models:
    """The models of one server."""

    def __init__(self, calls: CountingCalls, site: Site, version: Version) -> None:
        self.calls = calls
        # Each is kept under a model's digest, which changes whenever the model does.
        self.facts = Facts(seconds=LASTING)
        self._site = site
        self._has_own_engine = version < _LLAMA_CPP_FROM
        self._turns = Turns()
        # How many requests in progress have each length of their own, and when the last ended.
        self._lengths_in_use = Counter[int]()
        self._last_used = Facts(seconds=LASTING)
        # The length that the server last gave each model that has none of its own.
        self._defaults = Facts(seconds=LASTING)
        self._latest_default: int | None = None

    async def find(self, caller: Caller) -> Model:
        """Give the model that the caller names."""
        digest = await self._digest(caller)
        ask = partial(self._read_modelfile, digest, caller)
        if digest is None:
            return await ask()  # it is not listed, so the server will say what is wrong
        return await self.facts.learn(digest, ask)

    async def check_same(self, model: Model, caller: Caller) -> None:
        """Raise if the caller's name for a model has come to mean another."""
        if await self._digest(caller) != model.digest:
            raise not_ready("the model was replaced while this request was counted")

    def turn(self, caller: Caller) -> AbstractAsyncContextManager[Turn]:
        """Wait for the caller's turn at its model."""
        return self._turns.take(_full_name(caller.model or ""), caller)

    async def length_of(self, name: str) -> int | None:
        """Give a model's context length, as far as that can be told without loading it."""
        model = await self.find(Caller(name))
        num_ctx = model.num_ctx or self._latest_default
        return model.length_for(num_ctx) if num_ctx else None

    def expect_run(
        self, model: Model, num_ctx: int | None, load: Load, caller: Caller, *, has_options: bool
    ) -> Callable[[], Awaitable[Window]]:
        """Note that a preflight is about to run. It gives what reads the window afterwards."""
        started = time.monotonic()
        if num_ctx is None:
            num_ctx = model.num_ctx
        own_length = None
        if num_ctx is not None:
            own_length = model.length_for(num_ctx)
            self._lengths_in_use[own_length] += 1
            caller.lifetime.callback(self._release, own_length)

        async def read_window() -> Window:
            length = (
                own_length
                or await self._default_length(model, load, caller, started)
                or self._site.settings.max_model_len
            )
            if not length:
                why = "the server unloads it before its length can be read; pass --max-model-len"
                raise uncountable("model", why)
            return Window(
                min(length, model.trained_len),
                default_output=model.num_predict,
                advice=partial(advice_on_length, model, caller, has_options),
            )

        return read_window

    def _release(self, length: int) -> None:
        self._lengths_in_use -= Counter([length])
        self._last_used.put(length, time.monotonic())

    async def _digest(self, caller: Caller) -> str | None:
        name = _full_name(caller.model or "")
        listed = _named(name, _entries(await self.calls.ask("/api/tags", None, caller)))
        entry = listed[0] if listed else {}
        if entry.get("remote_host") or name.endswith((":cloud", "-cloud")):
            raise uncountable("model", "it runs on another server, which may cut what it is sent")
        return str(entry["digest"]) if "digest" in entry else None

    async def _read_modelfile(self, digest: str | None, caller: Caller) -> Model:
        shown = await self.calls.ask("/api/show", encode({"model": caller.model}), caller)
        lines = _PARAMETER.findall(str(shown.get("parameters") or ""))
        parameters = {name: int(value) for name, value in lines}
        info = shown.get("model_info") or {}
        architecture = info.get("general.architecture")
        has_sliding_window = f"{architecture}.attention.sliding_window" in info
        needs_one_batch = info.get(f"{architecture}.pooling_type", _POOLS_LAST) != _POOLS_LAST
        num_batch = None
        if needs_one_batch and not self._has_own_engine:
            num_batch = parameters.get("num_batch", _EMBEDDING_BATCH)
        return Model(
            digest,
            trained_len=info.get(f"{architecture}.context_length") or UNLIMITED,
            num_ctx=parameters.get("num_ctx"),
            num_predict=parameters.get("num_predict"),
            capabilities=tuple(shown.get("capabilities") or ()),
            details=shown.get("details"),
            cannot_step_back=self._has_own_engine and has_sliding_window,
            num_batch=num_batch,
        )

    async def _default_length(
        self, model: Model, load: Load, caller: Caller, started: float
    ) -> int | None:
        """Read the server's default length from /api/ps.

        That shows the length as the latest request set it, which may be another client's own. So a
        new length is believed only once it has been read twice, with a load in between, and if no
        request that asked for it has run since this one `started`.
        """
        name = _full_name(caller.model or "")
        readings: list[int] = []
        for _ in range(_MOST_READINGS):
            running = _entries(await self.calls.ask("/api/ps", None, caller))
            length = _running_length(running, name, model)
            if length:
                is_as_before = length == self._defaults.get(name)
                is_confirmed = length in readings and not self._was_asked_for(length, started)
                if is_as_before or is_confirmed:
                    self._defaults.put(name, length)
                    # A length that was lowered to suit this model says nothing of the others.
                    self._latest_default = length if length < model.trained_len else None
                    return length
                readings.append(length)
            await load()
        # Nothing was confirmed, so the least that is known is the safest.
        if earlier := self._defaults.get(name):
            readings.append(earlier)
        return min(readings, default=None)

    def _was_asked_for(self, length: int, since: float) -> bool:
        return self._lengths_in_use[length] > 0 or self._last_used.get(length, -math.inf) > since


def advice_on_length(
    model: Model,
    caller: Caller,
    has_options: bool,
    needed: int,
    options: Sequence[str] = ("num_ctx",),
) -> str:
    """Say how to raise some options to `needed`. Only a native route `has_options`."""

    def on_the_server(length: int) -> str:
        if model.num_ctx or "num_batch" in options:
            lines = " and ".join(f"PARAMETER {name} {length}" for name in options)
            return f"put {lines} in the model's Modelfile"
        return f"start Ollama with OLLAMA_CONTEXT_LENGTH={length}"

    def in_the_request(length: int) -> str:
        return f'send "options": {json.dumps(dict.fromkeys(options, length))}'

    def in_ollama_run(length: int) -> str:
        return f"type /set parameter num_ctx {length} in the chat, or {on_the_server(length)}"

    change = on_the_server
    if has_options and caller.user_agent.startswith(_OLLAMA_COMMAND):
        change = in_ollama_run
    elif has_options:
        change = in_the_request
    return advice_on_context(needed, model.trained_len, change)


def _running_length(running: list[JsonObject], name: str, model: Model) -> int | None:
    """Find a model in /api/ps. Those with the same weights run under the first one's name."""
    entries = _named(name, running)
    if not entries:
        weights = _weights(model.details)
        entries = [entry for entry in running if _weights(entry.get("details")) == weights]
    lengths = [entry.get("context_length") for entry in entries]
    return min((length for length in lengths if isinstance(length, int) and length), default=None)


def _weights(details: Any) -> list[Any]:
    return [(details or {}).get(key) for key in ("family", "parameter_size", "quantization_level")]


def _entries(reply: JsonObject) -> list[JsonObject]:
    return [entry for entry in reply.get("models") or () if isinstance(entry, dict)]


def _named(name: str, entries: list[JsonObject]) -> list[JsonObject]:
    return [entry for entry in entries if _full_name(str(entry.get("name"))) == name]


def _full_name(name: str) -> str:
    """Give a model's name in the one spelling that has a tag and no default registry."""
    name = _DEFAULT_PARTS.sub("", name.strip().lower()).removesuffix(":local")
    has_tag = ":" in name.rpartition("/")[2]
    return name if has_tag else f"{name}:latest"
