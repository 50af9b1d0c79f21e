"""The body of GET /admission/limits: the server, each limit in force, and where it came from."""

from admission import __version__
from admission.config.settings import Cap
from admission.core.jsonbody import MAX_DEPTH, MAX_NODES, JsonObject
from admission.core.limits import CLIENTS_CAP, MAX_INPUTS, MAX_PROMPTS
from admission.core.states import Up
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
_BY_THE_SERVER = {"tokenize": True, "local": None}


def describe(gate: Gate, clients_cap: Cap | None = None) -> JsonObject:
    settings, state = gate.rules.settings, gate.watch.state
    server, given = state.server, gate.rules.settings.max_model_len
    return {
        "version": __version__,
        "ready": isinstance(state, Up),
        "reason": state.reason or None,
        "shadow": settings.shadow,
        "server": server.kind,
        "upstream": settings.upstream,
        "vllm": server.origin,
        "models": {name: _lower(length, given) for name, length in server.models.items()},
        "limits": {
            name: {"value": value, "source": None if value is None else source}
            for name, (value, source) in _limits(gate, clients_cap).items()
        },
        "counting": server.counter.describe() if server.counter else server.kind and _BY_THE_SERVER,
    }


def _limits(gate: Gate, clients_cap: Cap | None) -> dict[str, tuple[object, str]]:
    def given(name: str) -> tuple[object, str]:
        return getattr(settings, name), settings.source_of(name)

    settings, hardware, server = gate.rules.settings, gate.rules.hardware, gate.watch.state.server
    model_len = _lower(server.model_len, settings.max_model_len)
    given_len = model_len == settings.max_model_len
    cap = clients_cap or settings.cap
    return {
        "cap": (cap, CLIENTS_CAP) if clients_cap else given("cap"),
        **{name: given(name) for name in _SHOWN_SETTINGS},
        "excess_max_tokens": (
            gate.rules.excess_max_tokens(server.slides),
            settings.source_of("excess_max_tokens"),
        ),
        "total_cap": given("total_cap") if settings.total_cap else (cap, "the cap"),
        "max_model_len": given("max_model_len") if given_len else (model_len, server.title),
        "warmup_shapes": ([shape._asdict() for shape in hardware.shapes] or None, hardware.source),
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


def _lower(*lengths: int | None) -> int | None:
    return min(filter(None, lengths), default=None)
