"""Find which kind of server is behind the proxy, by asking each kind in turn."""

from functools import partial

from admission.backends.generic import table as generic
from admission.backends.kinds import HELPER_APIS, KINDS
from admission.backends.probe import Absent, Look, Site, as_event, stand_in, unhealthy
from admission.backends.shim import table as shim
from admission.backends.shim.loader import load_shim
from admission.core.endpoint import Identity
from admission.core.errors import Refusal
from admission.core.server import Pass, Server, rows
from admission.core.states import Event, Unwell
from admission.counting.servercounter import ServerCounter

_BY_NAME = {kind.name: kind for kind in KINDS}
# The kinds that run a model themselves.
_ENGINES = tuple(kind for kind in KINDS if kind is not shim.KIND)
_NAMED_ENGINES = tuple(kind for kind in _ENGINES if kind is not generic.KIND)
# What those put in `owned_by`.
_KNOWN_OWNERS = ("vllm", "sglang", "llamacpp")
_HELPERS = rows(*map(Pass, HELPER_APIS))


class ServerSearch:
    """Finds the server behind one site."""

    def __init__(self, site: Site) -> None:
        settings = site.settings
        self._shim_file = None
        # What stands for the server until it is found.
        self.stand_in = stand_in(site.engine, _HELPERS)
        if settings.shim:
            self._shim_file = load_shim(settings.shim, settings.shim_config)
            self.stand_in = shim.unidentified(site, settings.vllm)

    async def probe(self, look: Look, last: Server, same: Identity | None) -> Event | Absent:
        """Look for a server. With `same`, it looks for that engine alone, or gives Absent."""
        find_engine = partial(self._find_engine, last=last, same=same)
        if self._shim_file:
            return await shim.probe(look, self._shim_file, last, find_engine)
        return await find_engine(look.at(look.site.engine))

    async def _find_engine(self, look: Look, last: Server, same: Identity | None) -> Event | Absent:
        if same:
            return await _recheck(look, same)
        for kind in _ENGINES if self._shim_file else KINDS:
            result = await kind.probe(look, None)
            if isinstance(result, Server):
                _keep_disproof(last, result)
            if not isinstance(result, Absent):
                return result
        try:
            return await _describe_stranger(look)
        except Refusal as refusal:
            return as_event(refusal)


async def current_signature(look: Look, identity: Identity) -> object:
    """Ask a server what it says of itself now."""
    return await _BY_NAME[identity.kind].signature(look.at(identity.origin))


async def _recheck(look: Look, same: Identity) -> Event | Absent:
    # A generic server is only what is left when no other kind is found, and a passing fault may
    # have hidden the true one. It is looked for again only where there is a reason to.
    if same.kind == generic.KIND.name and await _may_be_another_kind(look, same):
        for kind in _NAMED_ENGINES:
            if isinstance(await kind.probe(look, None), Server | Unwell):
                return Absent()
        same.facts.put("another kind", False)
    return await _BY_NAME[same.kind].probe(look, same)


async def _may_be_another_kind(look: Look, same: Identity) -> bool:
    was_just_ruled_out = same.facts.get("another kind") is False
    if was_just_ruled_out:
        return False
    try:
        cards = await look.model_cards()
    except Refusal:
        return False  # the probe that follows reports it
    return look.in_doubt or any(card.get("owned_by") in _KNOWN_OWNERS for card in cards)


def _keep_disproof(last: Server, new: Server) -> None:
    """Keep a local tokenizer that a request disproved out of use, while the models are the same."""
    if not (isinstance(last.counter, ServerCounter) and last.counter.is_disproved):
        return
    if new.counter and last.models == new.models:
        new.counter.give_up_local(last.counter.disagreement or "")


async def _describe_stranger(look: Look) -> Unwell:
    """Say what is wrong with a server that is of no known kind."""
    origin = look.origin
    health = await look.first_health()
    models = await look.get("/v1/models")
    if health.status >= 500:
        raise unhealthy(origin, health)
    if models.status in (401, 403):
        reason = f"{origin}/v1/models answered {models.status}; pass --upstream-api-key"
    else:
        supported = [kind for kind in KINDS if kind.apis and kind is not generic.KIND]
        titles = ", ".join(kind.title for kind in supported)
        reason = (
            f"{origin} answers {health.status} on /health and {models.status} on /v1/models, and "
            f"behaves as none of these: {titles}; check --upstream, or, for another server with "
            "OpenAI's API, pass --tokenizer and --max-model-len"
        )
    return Unwell(stand_in(origin, _HELPERS), reason)
