"""Ollama's models, and the context length that each request will run with."""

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
from admission.backends.probe import Site
from admission.core.errors import not_ready, uncountable
from admission.core.facts import LASTING, Facts
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import UNLIMITED, Window
from admission.counting.calls import CountingCalls

Load = Callable[[], Awaitable[object]]

_DEFAULT_PARTS = re.compile(r"^(?:https?://)?(?:registry\.ollama\.ai/)?(?:library/)?")
_LEAST_CONTEXT, LEAST_FOR_VISION = 4, 2048
_READINGS = 4
_LLAMA_CPP_FROM = (0, 30)
_EMBEDDING_BATCH = 2048
# Only a model that pools by its last token can take an input in several batches.
_POOLS_LAST = 3


@dataclass(frozen=True)
class Model:
    # It changes with the Modelfile.
    digest: str | None
    trained: int
    num_ctx: int | None
    num_predict: int | None
    capabilities: tuple[str, ...]
    details: Any
    # It cannot reuse its cache for the very prompt that it has just read.
    reads_again: bool
    # The most that it embeds, if an input must fit in one batch and the request sets no other.
    num_batch: int | None

    def length(self, asked: int) -> int:
        least = LEAST_FOR_VISION if "vision" in self.capabilities else _LEAST_CONTEXT
        return min(max(asked, least), self.trained)


class Models:
    def __init__(self, calls: CountingCalls, site: Site, version: tuple[int, ...]) -> None:
        self.calls = calls
        self._has_own_engine = version < _LLAMA_CPP_FROM
        # Each is kept under a model's digest, which changes whenever the model does.
        self.facts = Facts(seconds=LASTING)
        self._site = site
        self._turns = Turns()
        # How many requests in progress have each length of their own, and when the last ended.
        self._using = Counter[int]()
        self._last_used = Facts(seconds=LASTING)
        # The length that the server last gave each model that has none of its own.
        self._defaults = Facts(seconds=LASTING)
        self._latest_default: int | None = None

    async def find(self, caller: Caller) -> Model:
        digest = await self._digest(caller)
        ask = partial(self._read_modelfile, digest, caller)
        return await (self.facts.learn(digest, ask) if digest else ask())

    async def check_same(self, model: Model, caller: Caller) -> None:
        if await self._digest(caller) != model.digest:
            raise not_ready("the model was replaced while this request was counted")

    def turn(self, caller: Caller) -> AbstractAsyncContextManager[Turn]:
        return self._turns.take(_full_name(caller.model or ""), caller)

    async def length_of(self, name: str) -> int | None:
        """As far as that can be told without loading the model."""
        model = await self.find(Caller(name))
        return (asked := model.num_ctx or self._latest_default) and model.length(asked)

    def prepare(
        self, model: Model, num_ctx: int | None, load: Load, caller: Caller, has_options: bool
    ) -> Callable[[], Awaitable[Window]]:
        """Call it before the preflight, and its result after. `load` loads the model again."""
        asked, since = model.num_ctx if num_ctx is None else num_ctx, time.monotonic()
        if own := asked is not None and model.length(asked):
            self._using[own] += 1
            caller.lifetime.callback(self._release, own)

        async def window() -> Window:
            length = own or await self._default(model, load, caller, since)
            if not (length := length or self._site.settings.max_model_len):
                why = "the server unloads it before its length can be read; pass --max-model-len"
                raise uncountable("model", why)
            length, advice = (
                min(length, model.trained),
                partial(advice_on_length, model, has_options),
            )
            return Window(length, default_output=model.num_predict, advice=advice)

        return window

    def _release(self, length: int) -> None:
        self._using -= Counter([length])
        self._last_used.put(length, time.monotonic())

    async def _digest(self, caller: Caller) -> str | None:
        name = _full_name(caller.model or "")
        listed = _entries(await self.calls.ask("/api/tags", None, caller))
        entry = next((one for one in listed if _full_name(str(one.get("name"))) == name), {})
        if entry.get("remote_host") or name.endswith((":cloud", "-cloud")):
            raise uncountable("model", "it runs on another server, which may cut what it is sent")
        return str(entry["digest"]) if "digest" in entry else None

    async def _read_modelfile(self, digest: str | None, caller: Caller) -> Model:
        shown = await self.calls.ask("/api/show", encode({"model": caller.model}), caller)
        info, parameters = shown.get("model_info") or {}, str(shown.get("parameters") or "")
        found = dict(
            re.findall(r"(?m)^(num_ctx|num_predict|num_batch)\s+([1-9]\d*)\s*$", parameters)
        )
        architecture = info.get("general.architecture")
        pools_whole = info.get(f"{architecture}.pooling_type", _POOLS_LAST) != _POOLS_LAST
        batch = int(found.get("num_batch", _EMBEDDING_BATCH))
        return Model(
            digest,
            info.get(f"{architecture}.context_length") or UNLIMITED,
            int(found.get("num_ctx", 0)) or None,
            int(found.get("num_predict", 0)) or None,
            tuple(shown.get("capabilities") or ()),
            shown.get("details"),
            self._has_own_engine and f"{architecture}.attention.sliding_window" in info,
            batch if pools_whole and not self._has_own_engine else None,
        )

    async def _default(self, model: Model, load: Load, caller: Caller, since: float) -> int | None:
        """/api/ps gives the length as the latest request set it, which may be another client's.

        A new length is believed once it has been read twice, unless a request that asked for it
        has run `since` this one began. Failing that, the least that is known is the safest.
        """
        name, seen = _full_name(caller.model or ""), list[int]()
        for _ in range(_READINGS):
            running = _entries(await self.calls.ask("/api/ps", None, caller))
            if length := _running_length(running, name, model):
                anothers = self._using[length] or self._last_used.get(length, -math.inf) > since
                if length == self._defaults.get(name) or (length in seen and not anothers):
                    self._defaults.put(name, length)
                    self._latest_default = length if length < model.trained else None
                    return length
                seen.append(length)
            await load()
        return min(filter(None, (*seen, self._defaults.get(name))), default=None)


def advice_on_length(
    model: Model, has_options: bool, needed: int, names: Sequence[str] = ("num_ctx",)
) -> str:
    if needed > model.trained:
        return f"The model was trained for {model.trained} tokens, so no setting would do."
    if has_options:
        change = f'send "options": {json.dumps(dict.fromkeys(names, needed))}'
    elif model.num_ctx or "num_batch" in names:
        lines = " and ".join(f"PARAMETER {name} {needed}" for name in names)
        change = f"put {lines} in the model's Modelfile"
    else:
        change = f"start Ollama with OLLAMA_CONTEXT_LENGTH={needed}"
    return f"For a longer context, {change} (more allows a longer answer)."


def _running_length(running: list[JsonObject], name: str, model: Model) -> int | None:
    """Models that share their weights run as one, under the name that was loaded first."""

    def weights(details: Any) -> list[Any]:
        return [
            (details or {}).get(key) for key in ("family", "parameter_size", "quantization_level")
        ]

    named = [one for one in running if _full_name(str(one.get("name"))) == name]
    alike = [one for one in running if weights(one.get("details")) == weights(model.details)]
    lengths = (one.get("context_length") for one in named or alike)
    return min((length for length in lengths if isinstance(length, int) and length), default=None)


def _entries(reply: JsonObject) -> list[JsonObject]:
    return [entry for entry in reply.get("models") or () if isinstance(entry, dict)]


def _full_name(name: str) -> str:
    short = _DEFAULT_PARTS.sub("", name.strip().lower()).removesuffix(":local")
    return short if ":" in short.rpartition("/")[2] else f"{short}:latest"
