"""The table of the kinds of server, and how the one behind is picked from it."""

from admission.apis.common import unguarded
from admission.apis.paths import matches, normalised
from admission.backends.generic import table as generic
from admission.backends.kserve import table as kserve
from admission.backends.llamacpp import table as llamacpp
from admission.backends.ollama import table as ollama
from admission.backends.probe import Absent, Kind, Look, Site, as_event, stand_in, unhealthy
from admission.backends.sglang import table as sglang
from admission.backends.shim import table as shim
from admission.backends.shim.loader import load_shim
from admission.backends.tei import table as tei
from admission.backends.vllm import table as vllm
from admission.core.api import Api
from admission.core.endpoint import Identity
from admission.core.errors import Refusal
from admission.core.server import Pass, Server, rows
from admission.core.states import Event, Unwell
from admission.counting.servercounter import ServerCounter

# Each is asked in turn whether the server is its own, so the surest signs come first.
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
_BY_NAME = {kind.name: kind for kind in KINDS}
# These servers can be mounted under a prefix. Other kinds' paths are too plain to match so.
_MOUNTED = (shim.KIND, vllm.KIND, kserve.KIND)
# Where two kinds share a path, the first has its usual fields.
_APIS = dict.fromkeys(api for kind in (*_MOUNTED, ollama.KIND, *KINDS) for api in kind.apis)
COUNTED_APIS = tuple(api for api in _APIS if api.runs_prompts)
_CLOSED_APIS = tuple(unguarded(*kind.closed).api for kind in KINDS if kind.closed)
_MOUNTED_APIS = {api for kind in _MOUNTED for api in (*kind.apis, unguarded(*kind.closed).api)}
_HELPERS = rows(*(Pass(api) for api in _APIS if not api.runs_prompts))


def known_api(raw_path: str) -> Api | None:
    """The API that some kind of server counts at a path."""
    return _first_at(raw_path, COUNTED_APIS)


def known_closed(raw_path: str) -> Api | None:
    """Some kind of server runs a prompt at this path, which cannot be counted there."""
    return _first_at(raw_path, _CLOSED_APIS)


def changes_a_server(method: str, raw_path: str) -> bool:
    """Whether some kind of server is managed by such a request. It need not be identified yet."""
    path = normalised(raw_path)
    if method in ("DELETE", "PATCH"):
        return "/v1/responses/" not in path  # a stored response is its client's own
    return any(
        matches(pattern, raw_path, path) or matches(pattern, path, path)
        for api in _APIS
        if method in api.manages_by
        for pattern in api.paths
    )


def _first_at(raw_path: str, apis: tuple[Api, ...]) -> Api | None:
    path = normalised(raw_path)
    for api in apis:
        if any(
            matches(one, raw_path, path) if api in _MOUNTED_APIS else one == path
            for one in api.paths
        ):
            return api
    return None


class ServerSearch:
    """Finds the server behind one site."""

    def __init__(self, site: Site) -> None:
        settings = site.settings
        self._shim = load_shim(settings.shim, settings.shim_config) if settings.shim else None
        unknown = stand_in(site.engine, _HELPERS)
        self.stand_in = shim.unidentified(site, settings.vllm) if self._shim else unknown

    async def probe(self, look: Look, last: Server, same: Identity | None) -> Event | Absent:
        """With `same`, it looks only for the engine that was there, and gives Absent otherwise."""

        async def find_engine(look: Look) -> Event | Absent:
            return await (_recheck(look, same) if same else self._identify(look, last))

        if self._shim:
            return await shim.probe(look, self._shim, last, find_engine)
        return await find_engine(look.at(look.site.engine))

    async def _identify(self, look: Look, last: Server) -> Event:
        for kind in KINDS[1:] if self._shim else KINDS:
            if not isinstance(found := await kind.probe(look, None), Absent):
                if isinstance(found, Server):
                    _keep_disproof(last, found)
                return found
        try:
            return await _stranger(look)
        except Refusal as refusal:
            return as_event(refusal)


async def current_signature(look: Look, identity: Identity) -> object:
    return await _BY_NAME[identity.kind].signature(look.at(identity.origin))


async def _recheck(look: Look, same: Identity) -> Event | Absent:
    # A generic server is only what is left when no other kind is found, and a passing fault may
    # have hidden the true one. It is looked for again only where there is a reason to.
    if same.kind == generic.KIND.name and await _may_be_another_kind(look, same):
        for kind in KINDS[1:-1]:
            if isinstance(await kind.probe(look, None), Server | Unwell):
                return Absent()
        same.facts.put("another kind", False)
    return await _BY_NAME[same.kind].probe(look, same)


async def _may_be_another_kind(look: Look, same: Identity) -> bool:
    if same.facts.get("another kind") is False:
        return False
    try:
        owners = [card.get("owned_by") for card in await look.model_cards()]
    except Refusal:
        return False  # the probe that follows reports it
    return look.in_doubt or any(owner in ("vllm", "sglang", "llamacpp") for owner in owners)


def _keep_disproof(last: Server, found: Server) -> None:
    """A local tokenizer that a request disproved stays so while the same models are served."""
    old, new = last.counter, found.counter
    if isinstance(old, ServerCounter) and old.is_disproved and new and last.models == found.models:
        new.give_up_local(old.disagreement or "")


async def _stranger(look: Look) -> Event:
    origin, health, models = look.origin, await look.first_health(), await look.get("/v1/models")
    if health.status >= 500:
        raise unhealthy(origin, health.status)
    if models.status in (401, 403):
        reason = f"{origin}/v1/models answered {models.status}; pass --upstream-api-key"
    else:
        titles = ", ".join(kind.title for kind in KINDS[:-1] if kind.apis)
        reason = (
            f"{origin} answers {health.status} on /health and {models.status} on /v1/models, and "
            f"behaves as none of these: {titles}; check --upstream, or, for another server with "
            "OpenAI's API, pass --tokenizer and --max-model-len"
        )
    return Unwell(stand_in(origin, _HELPERS), reason)
