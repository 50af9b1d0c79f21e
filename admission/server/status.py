"""The body of GET /admission/limits: each limit in force, and where it came from."""

from admission import __version__
from admission.counting.counter import Counter
from admission.jsonbody import MAX_DEPTH, MAX_NODES, JsonObject
from admission.monitor import Monitor
from admission.policy.limits import MAX_PROMPTS
from admission.spyre import POOLING_LENS
from admission.startup import Setup
from admission.vendor.trim import context_limit, record_limit

# A list of what to show, so that no key can come to be shown by accident.
_SHOWN_SETTINGS = (
    "cap",
    "default_max_tokens",
    "excess_max_tokens",
    "max_body_bytes",
    "max_inflight",
    "max_buffered_bytes",
    "upstream_timeout",
)
_FROM_SHIM = "the shim's /health"


def describe_limits(setup: Setup, monitor: Monitor) -> JsonObject:
    settings, hardware, gate = setup.settings, setup.hardware, monitor.gate
    model_len = gate.limits.model_len if gate else settings.max_model_len
    given_len = model_len is not None and model_len == settings.max_model_len
    shim = gate.shim if gate else None
    limits = {name: (getattr(settings, name), settings.source_of(name)) for name in _SHOWN_SETTINGS}
    limits |= {
        "total_cap": (
            settings.total_cap or settings.cap,
            settings.source_of("total_cap") if settings.total_cap else "the cap",
        ),
        "max_model_len": (model_len, settings.source_of("max_model_len") if given_len else "vLLM"),
        "warmup_shapes": ([shape._asdict() for shape in hardware.shapes] or None, hardware.source),
        "block_size": (hardware.block_size, hardware.source),
        "pooling_prompt_len": (hardware.pooling_len, POOLING_LENS),
        "shim_record_tokens": (shim and record_limit(shim), _FROM_SHIM),
        "shim_context_tokens": (
            shim and context_limit(shim),
            f"{_FROM_SHIM} and --shim-context-slack",
        ),
        "max_prompts": (MAX_PROMPTS, "fixed"),
        "max_json_depth": (MAX_DEPTH, "fixed"),
        "max_json_nodes": (MAX_NODES, "fixed"),
    }
    return {
        "version": __version__,
        "ready": monitor.problem is None,
        "reason": monitor.problem,
        "shadow": settings.shadow,
        "upstream": settings.upstream,
        "vllm": monitor.vllm_origin,
        "limits": {
            name: {"value": value, "source": None if value is None else source}
            for name, (value, source) in limits.items()
        },
        "counting": _describe_counting(gate.counter) if gate else None,
    }


def _describe_counting(counter: Counter) -> JsonObject:
    local = counter.local
    return {
        "tokenize": counter.remote is not None,
        "local": local
        and {
            "tokenizer": local.name,
            "engine": local.engine,
            "in_use": bool(counter.trusted),
            "used_for": sorted(counter.trusted),
            "disagreement": counter.disagreement,
        },
    }
