"""The body of GET /admission/limits: the server, each limit in force, and where it came from."""

from admission import __version__
from admission.config.settings import Cap
from admission.core.jsonbody import MAX_DEPTH, MAX_NODES, JsonObject
from admission.core.limits import CLIENTS_CAP, MAX_INPUTS, MAX_PROMPTS
from admission.core.server import Server
from admission.gate.gate import Gate

# A list of what to show, so that no key can come to be shown by accident.
_SHOWN_SETTINGS = (
    "default_max_tokens",
    "allow_unread",
    "max_body_bytes",
    "max_inflight",
    "max_buffered_bytes",
    "upstream_timeout",
)


def describe(gate: Gate, clients_cap: Cap | None = None) -> JsonObject:
    """Describe the proxy as one client meets it."""
    settings = gate.policy.settings
    server = gate.watch.state.server
    models = {
        name: _least(length, settings.max_model_len) for name, length in server.models.items()
    }
    limits = {}
    for name, (value, source) in _limits(gate, clients_cap).items():
        limits[name] = {"value": value, "source": None if value is None else source}
    return {
        "version": __version__,
        "ready": not gate.watch.problem,
        "reason": gate.watch.problem or None,
        "shadow": settings.shadow,
        "server": server.kind,
        "upstream": settings.upstream,
        "vllm": server.origin,
        "models": models,
        "limits": limits,
        "counting": _counting(server),
    }


def _counting(server: Server) -> JsonObject | None:
    if server.counter:
        return server.counter.describe()
    if server.kind:
        return {"tokenize": True, "local": None}  # the server counts in a way of its own
    return None


def _limits(gate: Gate, clients_cap: Cap | None) -> dict[str, tuple[object, str]]:
    """Give each limit's value, and where that came from."""
    settings = gate.policy.settings
    hardware = gate.policy.hardware
    server = gate.watch.state.server

    def setting(name: str) -> tuple[object, str]:
        return getattr(settings, name), settings.source_of(name)

    cap = (clients_cap, CLIENTS_CAP) if clients_cap else setting("cap")
    total_cap = setting("total_cap") if settings.total_cap else (cap[0], "the cap")
    max_model_len = setting("max_model_len")
    if _least(server.model_len, settings.max_model_len) != settings.max_model_len:
        max_model_len = server.model_len, server.title
    excess_max_tokens = gate.policy.excess_max_tokens(server.slides)
    shapes = [shape._asdict() for shape in hardware.shapes]
    return {
        "cap": cap,
        **{name: setting(name) for name in _SHOWN_SETTINGS},
        "excess_max_tokens": (excess_max_tokens, settings.source_of("excess_max_tokens")),
        "total_cap": total_cap,
        "max_model_len": max_model_len,
        "warmup_shapes": (shapes or None, hardware.source),
        "block_size": (hardware.block_size, hardware.source),
        "pooling_prompt_len": (hardware.pooling_len, hardware.pooling_source),
        "shim_record_tokens": (None, ""),
        "shim_context_tokens": (None, ""),
        **server.limits,
        "max_prompts": (MAX_PROMPTS, "fixed"),
        "max_inputs": (MAX_INPUTS, "fixed"),
        "max_json_depth": (MAX_DEPTH, "fixed"),
        "max_json_nodes": (MAX_NODES, "fixed"),
    }


def _least(*lengths: int | None) -> int | None:
    return min((length for length in lengths if length), default=None)
