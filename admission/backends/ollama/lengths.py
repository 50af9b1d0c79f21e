"""The context length that a request will run with, which Ollama reports only in pieces."""

import math
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from admission.backends.calls import CountingCalls
from admission.backends.probe import Site
from admission.core.errors import not_ready, uncountable
from admission.core.facts import Facts
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode
from admission.core.limits import UNLIMITED, Window

Load = Callable[[], Awaitable[object]]

_DEFAULT_PARTS = re.compile(r"^(?:https?://)?(?:registry\.ollama\.ai/)?(?:library/)?")
_LEAST_CONTEXT = 4
_READINGS = 4


@dataclass(frozen=True)
class _Modelfile:
    trained: int
    num_ctx: int | None
    num_predict: int | None
    details: Any


class Lengths:
    def __init__(self, calls: CountingCalls, site: Site) -> None:
        self._calls = calls
        self._site = site
        # How many requests in progress have each length of their own, and when the last ended.
        self._using = Counter[int]()
        self._last_used = Facts()
        # By a model's digest, which changes with its Modelfile.
        self._modelfiles = Facts()
        # The length that the server last gave each model that has none of its own.
        self._defaults = Facts()

    async def find_model(self, caller: Caller) -> JsonObject:
        """The model's entry in the server's list, or {}. It must be one that runs here."""
        name = _full_name(caller.model or "")
        listed = _entries(await self._calls.ask("/api/tags", None, caller))
        entry = next((one for one in listed if _full_name(str(one.get("name"))) == name), {})
        if entry.get("remote_host") or name.endswith((":cloud", "-cloud")):
            raise uncountable("model", "it runs on another server, which may cut what it is sent")
        if (entry.get("details") or {}).get("format") == "safetensors":
            raise uncountable("model", "it runs on an engine that has no switch against cutting")
        return entry

    async def check_same_model(self, entry: JsonObject, caller: Caller) -> None:
        if (await self.find_model(caller)).get("digest") != entry.get("digest"):
            raise not_ready("the model was replaced while this request was counted")

    async def prepare(
        self, entry: JsonObject, num_ctx: int | None, load: Load, caller: Caller
    ) -> Callable[[], Awaitable[Window]]:
        """Call it before the preflight, and its result after. `load` loads the model again."""
        ask = partial(self._read_modelfile, caller)
        digest, since = entry.get("digest"), time.monotonic()
        modelfile = await (self._modelfiles.learn(str(digest), ask) if digest else ask())
        own = modelfile.num_ctx if num_ctx is None else max(num_ctx, _LEAST_CONTEXT)
        if own:
            self._using[own := min(own, modelfile.trained)] += 1
            caller.lifetime.callback(self._release, own)

        async def window() -> Window:
            length = own or await self._default(modelfile, load, caller, since)
            if not (length := length or self._site.settings.max_model_len):
                why = "the server unloads it before its length can be read; pass --max-model-len"
                raise uncountable("model", why)
            return Window(min(length, modelfile.trained), default_output=modelfile.num_predict)

        return window

    def _release(self, length: int) -> None:
        self._using -= Counter([length])
        self._last_used.put(length, time.monotonic())

    async def _read_modelfile(self, caller: Caller) -> _Modelfile:
        shown = await self._calls.ask("/api/show", encode({"model": caller.model}), caller)
        info, parameters = shown.get("model_info") or {}, str(shown.get("parameters") or "")
        found = dict(re.findall(r"(?m)^(num_ctx|num_predict)\s+([1-9]\d*)\s*$", parameters))
        return _Modelfile(
            info.get(f"{info.get('general.architecture')}.context_length") or UNLIMITED,
            int(found.get("num_ctx", 0)) or None,
            int(found.get("num_predict", 0)) or None,
            shown.get("details"),
        )

    async def _default(
        self, modelfile: _Modelfile, load: Load, caller: Caller, since: float
    ) -> int | None:
        """/api/ps gives the length as the latest request set it, which may be another client's.

        A new length is believed once it has been read twice, unless a request that asked for it
        has run `since` this one began. Failing that, the least that is known is the safest.
        """
        name, seen = _full_name(caller.model or ""), list[int]()
        for _ in range(_READINGS):
            running = _entries(await self._calls.ask("/api/ps", None, caller))
            if length := _running_length(running, name, modelfile):
                anothers = self._using[length] or self._last_used.get(length, -math.inf) > since
                if length == self._defaults.get(name) or (length in seen and not anothers):
                    self._defaults.put(name, length)
                    return length
                seen.append(length)
            await load()
        return min(filter(None, (*seen, self._defaults.get(name))), default=None)


def _running_length(running: list[JsonObject], name: str, modelfile: _Modelfile) -> int | None:
    """Models that share their weights run as one, under the name that was loaded first."""

    def weights(details: Any) -> list[Any]:
        return [
            (details or {}).get(key) for key in ("family", "parameter_size", "quantization_level")
        ]

    named = [one for one in running if _full_name(str(one.get("name"))) == name]
    alike = [one for one in running if weights(one.get("details")) == weights(modelfile.details)]
    lengths = (one.get("context_length") for one in named or alike)
    return min((length for length in lengths if isinstance(length, int) and length), default=None)


def _entries(reply: JsonObject) -> list[JsonObject]:
    return [entry for entry in reply.get("models") or () if isinstance(entry, dict)]


def _full_name(name: str) -> str:
    short = _DEFAULT_PARTS.sub("", name.strip().lower()).removesuffix(":local")
    return short if ":" in short.rpartition("/")[2] else f"{short}:latest"
