"""The decision shim: the table of the vLLM behind it, and three rows more."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from admission.apis.common import HELPERS, OTHER
from admission.apis.decisions import ALPHA, OPENAI_DECISIONS, SYSTEM_ONE
from admission.backends.probe import Absent, Kind, Look, Site, as_event, stand_in
from admission.backends.shim.counting import test_a_decision
from admission.backends.shim.endpoints import (
    DecisionEndpoint,
    OpenAiDecisionEndpoint,
    UntestedEndpoint,
)
from admission.backends.shim.health import ShimHealth, check_same_shim, locate_vllm
from admission.backends.shim.loader import ShimFile
from admission.backends.shim.rendering import Shim
from admission.backends.shim.trim import context_limit, record_limit
from admission.core.endpoint import Cuts, Identity
from admission.core.errors import Refusal, not_ready
from admission.core.server import Closed, Diagnosis, Row, Server, rows
from admission.core.states import Event, Lost, Slow, Unwell
from admission.counting.counter import Counter
from admission.counting.tokenizing import Tokenizing, windows
from admission.runtime.client import Answer

# It would leave the body unread, and take that for its next request.
_NO_OTHER_ROUTE = Closed(OTHER, absent="The shim has no such route.")
_FROM_HEALTH = "the shim's /health"
_FROM_BOTH = f"{_FROM_HEALTH} and --shim-context-slack"


async def probe(
    look: Look,
    file: ShimFile,
    last: Server,
    find_engine: Callable[[Look], Awaitable[Event | Absent]],
) -> Event | Absent:
    """Look at the shim, and then at the vLLM behind it, whose routes go on if the shim is down."""
    origin = last.origin
    # The running shim, or why it cannot be used.
    shim: Shim | str
    try:
        origin = await _vllm_of(look) or origin
        shim = await _running(look, file)
    except Refusal as refusal:
        if refusal.is_delay:
            return as_event(refusal)
        shim = refusal.message
    if not origin:
        return Lost(str(shim))

    engine = await find_engine(look.at(origin))
    if isinstance(engine, Absent | Slow):
        return engine
    if not isinstance(engine, Server):
        return _without_an_engine(look.site, origin, last, engine.reason)
    if not isinstance(engine.counter, Counter):
        reason = f"the shim needs vLLM behind it, but {origin} is {engine.title}"
        return _without_an_engine(look.site, origin, last, reason)
    if isinstance(shim, str):
        return _without_the_shim(look.site, engine, shim)

    try:
        identity = await _tested(look, engine, shim)
    except Refusal as refusal:
        if refusal.is_delay and last.kind:
            return as_event(refusal)
        return _without_the_shim(look.site, engine, refusal.message)
    return in_front_of(look.site, engine, shim, identity)


def _without_an_engine(site: Site, origin: str, last: Server, reason: str) -> Lost | Unwell:
    if last.kind:
        return Lost(reason)
    return Unwell(unidentified(site, origin), reason)


def _without_the_shim(site: Site, engine: Server, fault: str) -> Unwell:
    assert engine.identity
    engine.identity.kept.put("shim", None)
    routes = _uncounted(site) | _routes_of(engine) | rows(_NO_OTHER_ROUTE)
    spared = [row.api for row in engine.routes.values() if row.api not in KIND.apis]
    return Unwell(replace(engine, kind=KIND.name, routes=routes), fault, spared)


def in_front_of(site: Site, engine: Server, shim: Shim, identity: Identity) -> Server:
    """Add the shim's routes to the table of its engine."""
    assert isinstance(engine.counter, Counter) and engine.model_len
    tokenizing = Tokenizing(engine.counter, windows(engine.models, engine.model_len))
    openai: Row = OpenAiDecisionEndpoint(OPENAI_DECISIONS, identity, shim, tokenizing)
    if not shim.file.has("openai_request"):
        openai = Closed(OPENAI_DECISIONS, absent="This release of the shim has no /v1/decisions.")
    own = rows(
        DecisionEndpoint(SYSTEM_ONE, identity, shim, tokenizing),
        DecisionEndpoint(ALPHA, identity, shim, tokenizing),
        openai,
    )
    return replace(
        engine,
        kind=KIND.name,
        routes=own | _routes_of(engine) | rows(_NO_OTHER_ROUTE),
        diagnoses=(*engine.diagnoses, *_diagnoses(site, shim)),
        limits={
            "shim_record_tokens": (record_limit(shim), _FROM_HEALTH),
            "shim_context_tokens": (context_limit(shim), _FROM_BOTH),
        },
    )


def _routes_of(engine: Server) -> dict[str, Row]:
    """The shim's clients may use the vLLM behind it, but not manage it or ask it for decisions."""
    return {
        path: row
        for path, row in engine.routes.items()
        if not row.api.manages_by and row.api not in KIND.apis
    }


def unidentified(site: Site, engine_origin: str | None) -> Server:
    """Make what stands for a shim whose engine has not been found."""
    return stand_in(engine_origin, _uncounted(site) | rows(*HELPERS, _NO_OTHER_ROUTE))


def _uncounted(site: Site) -> dict[str, Row]:
    untested = Identity(KIND.name, site.settings.upstream, None)
    return rows(*(UntestedEndpoint(api, untested, Cuts.UNASKED) for api in KIND.apis))


async def _signature(look: Look) -> ShimHealth | str | None:
    """What the shim says of itself, or why that is of no use."""
    answer = await _health(look.at(look.site.settings.upstream))
    if "shim" not in answer.body:
        return None
    try:
        return ShimHealth.read(answer.body)
    except Refusal as refusal:
        return refusal.message


async def _health(look: Look) -> Answer:
    """Give the upstream's /health. It is asked for anew only while the upstream may be a shim."""
    is_expected = look.site.settings.shim is not None
    advice = "start the shim, or check --upstream" if is_expected else None
    first = look.site.first_health.get(look.origin)
    if first and "shim" in first.answer.body:
        answer = await look.get("/health", advice)
        if "shim" not in answer.body:
            look.site.first_health.pop(look.origin, None)
        return answer
    answer = await look.first_health(advice)
    if is_expected and answer.status != 200:
        return await look.get("/health", advice)
    return answer


async def _without_its_file(look: Look, identity: Identity) -> Unwell:
    settings = look.site.settings
    reason = f"{settings.upstream} is a decision shim; pass --shim with its Python file"
    return Unwell(unidentified(look.site, settings.vllm), reason)


async def _vllm_of(look: Look) -> str | None:
    """A shim that is unwell still says where its vLLM is, whose fault may be the cause."""
    health = await _signature(look)
    return locate_vllm(look.site.settings, health) if isinstance(health, ShimHealth) else None


async def _running(look: Look, file: ShimFile) -> Shim:
    answer = await _health(look)
    if "shim" not in answer.body:
        raise not_ready(
            f"{look.origin}/health answered {answer.status} and not as a shim does; "
            "point --upstream at the shim, or leave out --shim"
        )
    if answer.status != 200:
        why = "it is warming up" if answer.body.get("warming") else answer.body.get("error")
        raise not_ready(f"the shim's /health answered {answer.status}: {str(why)[:300]}")
    health = ShimHealth.read(answer.body)
    check_same_shim(file, health)
    return Shim(file, health, look.site.settings.shim_context_slack)


async def _tested(look: Look, engine: Server, shim: Shim) -> Identity:
    """Test a shim that is new or in doubt, and give its identity.

    A shim can restart with another system prompt between two probes, and report the same.
    """
    assert engine.identity and isinstance(engine.counter, Counter)
    known: Identity | None = engine.identity.kept.get("shim")
    if known and known.signature != shim.health:
        known = None
    if look.site.may_run and (known is None or look.in_doubt):
        must_match = look.site.settings.on_count_mismatch == "withhold"
        await test_a_decision(look.site.client, look.origin, shim, engine.counter, must_match)
    if known is None:
        known = Identity(KIND.name, look.origin, shim.health)
        engine.identity.kept.put("shim", known)
    return known


def _diagnoses(site: Site, shim: Shim) -> Iterator[Diagnosis]:
    must_match = site.settings.on_count_mismatch == "withhold"
    how = "reported a test decision as counted" if must_match else "answered a test decision"
    yield Diagnosis("ok", "shim", f"{site.settings.upstream} {how}")
    configured = shim.file.contract.max_state_tokens
    running = shim.health.max_state_tokens
    # The latest shim's state_cap says that a variable, not a config, moved it.
    if configured != running and shim.health.state_cap is None:
        yield Diagnosis(
            "FAIL",
            "config",
            f"{shim.file.config_path} has max_state_tokens {configured} where the running "
            f"shim has {running}; point --shim-config at the config it runs with",
        )


KIND = Kind(
    "shim",
    "the decision shim",
    apis=(SYSTEM_ONE, ALPHA, OPENAI_DECISIONS),
    # Any other spelling of these would reach vLLM, which has such routes too.
    closed=(SYSTEM_ONE.name, ALPHA.name, OPENAI_DECISIONS.name),
    signature=_signature,
    table=_without_its_file,
)
