"""The table of the kinds of server, and how the one behind is picked from it."""

from admission.backends.base import Ailing, Backend, Probe, Site
from admission.backends.generic import Generic
from admission.backends.kserve import Kserve
from admission.backends.llamacpp.backend import LlamaCpp
from admission.backends.ollama.backend import Ollama
from admission.backends.sglang import Sglang
from admission.backends.shim import backend as shim
from admission.backends.shim.decisions import decision_api
from admission.backends.tei import Tei
from admission.backends.vllm.backend import Vllm
from admission.errors import not_ready
from admission.model import Api

# Each is asked in turn whether the server is its own, so the surest signs come first.
ENGINES: tuple[type[Backend], ...] = (LlamaCpp, Sglang, Ollama, Kserve, Tei, Vllm, Generic)
# The shim is found apart, since it stands in front of one of the others.
KINDS: tuple[type[Backend], ...] = (*ENGINES, shim.ShimBackend)
# vLLM's come first, since its spelling of a shared path is the usual one.
_APIS = (*Vllm.apis, *Ollama.apis, *(api for kind in KINDS for api in kind.apis))
COUNTED_APIS = tuple(dict.fromkeys(api for api in _APIS if api.read is not None))
# These servers can be mounted under a prefix. Other kinds' paths are too plain to match so.
_UNDER_ANY_PREFIX = shim.Front.apis


def known_api(raw_path: str, path: str) -> Api | None:
    """The API that some kind of server counts at a path."""
    counted = (
        api
        for api in COUNTED_APIS
        if path in api.paths or (api in _UNDER_ANY_PREFIX and path.endswith(api.paths))
    )
    return decision_api(raw_path) or next(counted, None)


def known_closed(path: str) -> bool:
    """Whether some kind of server runs a prompt at a path, which cannot be counted there."""
    return path.endswith(Vllm.closed + Kserve.closed) or any(path in kind.closed for kind in KINDS)


def stand_in(site: Site) -> Backend:
    """What stands for the server until it has been identified."""
    if site.settings.shim:
        return shim.stand_in(site)
    return _Stranger(site=site, origin=site.engine)


async def identify(probe: Probe, last: Backend) -> Backend:
    """The server behind, tested and ready to count. `last` is what was there before."""

    async def find_engine(origin: str) -> Backend:
        for kind in ENGINES:
            if found := await kind.find(probe, origin):
                return found.succeeding(last)
        reason = await _describe_stranger(probe, origin)
        if (await probe.get(origin, "/health")).status >= 500:
            raise not_ready(reason)
        raise Ailing(_Stranger(site=probe.site, origin=origin), reason)

    return await shim.find(probe, last, find_engine) or await find_engine(probe.site.engine)


class _Stranger(Backend):
    apis = tuple(api for api in _APIS if not api.runs_prompts)
    judges_host = True  # for all that is known


async def _describe_stranger(probe: Probe, origin: str) -> str:
    health, models = [await probe.get(origin, path) for path in ("/health", "/v1/models")]
    if health.status >= 500:
        return f"{origin}/health answered {health.status}; wait for the server, or see its log"
    if models.status in (401, 403):
        return f"{origin}/v1/models answered {models.status}; pass --upstream-api-key"
    titles = ", ".join(kind.title for kind in KINDS if kind.kind not in (None, "generic"))
    return (
        f"{origin} answers {health.status} on /health and {models.status} on /v1/models, and "
        f"behaves as none of these: {titles}; check --upstream, or, for another server with "
        "OpenAI's API, pass --tokenizer and --max-model-len"
    )
