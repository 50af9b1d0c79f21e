"""The table of the kinds of server, and what it says of a path whatever the server is."""

from admission.apis.common import unguarded
from admission.apis.paths import matches, normalised
from admission.backends.generic import table as generic
from admission.backends.kserve import table as kserve
from admission.backends.llamacpp import table as llamacpp
from admission.backends.ollama import table as ollama
from admission.backends.probe import Kind
from admission.backends.sglang import table as sglang
from admission.backends.shim import table as shim
from admission.backends.tei import table as tei
from admission.backends.vllm import table as vllm
from admission.core.api import Api

# Each is asked in turn whether the server is its own, so the surest signatures come first.
KINDS: tuple[Kind, ...] = (
    shim.KIND,
    llamacpp.KIND,
    sglang.KIND,
    ollama.KIND,
    kserve.KIND,
    tei.KIND,
    vllm.KIND,
    generic.KIND,
)
# These servers can be mounted under a prefix. Other kinds' paths are too plain to match so.
_MOUNTED = (shim.KIND, vllm.KIND, kserve.KIND)
_MOUNTED_APIS = {api for kind in _MOUNTED for api in (*kind.apis, unguarded(*kind.closed).api)}
# Where two kinds share a path, the first in this order has its usual fields.
_BY_PRECEDENCE = (*_MOUNTED, ollama.KIND, *KINDS)
_APIS = tuple(dict.fromkeys(api for kind in _BY_PRECEDENCE for api in kind.apis))
COUNTED_APIS = tuple(api for api in _APIS if api.runs_prompts)
HELPER_APIS = tuple(api for api in _APIS if not api.runs_prompts)
_CLOSED_APIS = tuple(unguarded(*kind.closed).api for kind in KINDS if kind.closed)


def known_api(raw_path: str) -> Api | None:
    """Give the API that some kind of server counts at a path."""
    return _first_at(raw_path, COUNTED_APIS)


def known_closed(raw_path: str) -> Api | None:
    """Give the API with which some kind of server runs an uncountable prompt at a path."""
    return _first_at(raw_path, _CLOSED_APIS)


def changes_a_server(method: str, raw_path: str) -> bool:
    """Whether some kind of server is managed by such a request. It need not be identified yet."""
    path = normalised(raw_path)
    if method in ("DELETE", "PATCH"):
        return "/v1/responses/" not in path  # a stored response is its client's own
    patterns = [pattern for api in _APIS if method in api.manages_by for pattern in api.paths]
    # A gateway may resolve the dots in a path before the server sees it.
    return any(
        matches(pattern, raw_path, path) or matches(pattern, path, path) for pattern in patterns
    )


def _first_at(raw_path: str, apis: tuple[Api, ...]) -> Api | None:
    path = normalised(raw_path)
    for api in apis:
        if api in _MOUNTED_APIS:
            is_at_path = any(matches(pattern, raw_path, path) for pattern in api.paths)
        else:
            is_at_path = path in api.paths
        if is_at_path:
            return api
    return None
