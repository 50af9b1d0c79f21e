"""The context length that a request will run with, which Ollama reports only in pieces."""

import re
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from admission.backends.base import Site
from admission.counting.calls import CountingCalls
from admission.counting.prompts import Caller
from admission.errors import uncountable
from admission.jsonbody import JsonObject, encode
from admission.policy.limits import UNLIMITED, Window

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
        # The lengths that clients have lately asked for by themselves.
        self._asked: deque[int] = deque(maxlen=256)
        # By digest, which changes with a model's Modelfile.
        self._modelfiles: dict[str, _Modelfile] = {}
        # The length that the server last gave each model that has none of its own.
        self._defaults: dict[str, int] = {}

    async def find_model(self, caller: Caller, num_ctx: int | None) -> JsonObject:
        """The model's entry in the server's list, or {}. It must be one that runs here."""
        self._asked.extend([num_ctx] if num_ctx else [])
        name = _full_name(caller.model or "")
        listed = _entries(await self._calls.ask("/api/tags", None, caller))
        digests = {str(entry.get("digest")) for entry in listed}
        self._modelfiles = {key: one for key, one in self._modelfiles.items() if key in digests}
        entry = next((one for one in listed if _full_name(str(one.get("name"))) == name), {})
        if entry.get("remote_host") or name.endswith((":cloud", "-cloud")):
            raise uncountable("model", "it runs on another server, which may cut what it is sent")
        if (entry.get("details") or {}).get("format") == "safetensors":
            raise uncountable("model", "it runs on an engine that has no switch against cutting")
        return entry

    async def window(
        self, entry: JsonObject, num_ctx: int | None, load: Load, caller: Caller
    ) -> Window:
        """For a model that a preflight has just loaded. `load` loads it so again."""
        modelfile = await self._modelfile(entry, caller)
        length = modelfile.num_ctx if num_ctx is None else max(num_ctx, _LEAST_CONTEXT)
        if length:
            self._asked.append(min(length, modelfile.trained))
        else:
            length = (
                await self._default(modelfile, load, caller) or self._site.settings.max_model_len
            )
        if length is None:
            raise uncountable(
                "model", "the server unloads it before its length can be read; pass --max-model-len"
            )
        default_output = modelfile.num_predict
        return Window(min(length, modelfile.trained), slides=True, default_output=default_output)

    async def _modelfile(self, entry: JsonObject, caller: Caller) -> _Modelfile:
        digest = entry.get("digest")
        if digest and str(digest) in self._modelfiles:
            return self._modelfiles[str(digest)]
        shown = await self._calls.ask("/api/show", encode({"model": caller.model}), caller)
        info, parameters = shown.get("model_info") or {}, str(shown.get("parameters") or "")
        found = dict(re.findall(r"(?m)^(num_ctx|num_predict)\s+([1-9]\d*)\s*$", parameters))
        modelfile = _Modelfile(
            info.get(f"{info.get('general.architecture')}.context_length") or UNLIMITED,
            int(found.get("num_ctx", 0)) or None,
            int(found.get("num_predict", 0)) or None,
            shown.get("details"),
        )
        if digest:
            self._modelfiles[str(digest)] = modelfile
        return modelfile

    async def _default(self, modelfile: _Modelfile, load: Load, caller: Caller) -> int | None:
        """/api/ps gives the length as the latest request set it, which may be another client's.

        A new length is believed once it has been read twice, and no client has asked for it. If
        none is, the least that was seen is safe.
        """
        name, seen = _full_name(caller.model), list[int]()
        for _ in range(_READINGS):
            running = _entries(await self._calls.ask("/api/ps", None, caller))
            if length := _running_length(running, name, modelfile):
                if length == self._defaults.get(name) or (
                    length in seen and length not in self._asked
                ):
                    self._defaults[name] = length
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
