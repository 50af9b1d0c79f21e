"""Log a server that has been found, and the limits that are in force in front of it."""

from functools import partial

from admission.config.policy import Policy
from admission.config.settings import Settings
from admission.core.limits import UNLIMITED
from admission.core.server import Server
from admission.runtime.logs import log, printable, timed

_MOST_MODELS_NAMED = 5


def announce(server: Server, settings: Settings) -> None:
    """Log that a server is ready."""
    warnings = [diagnosis.text for diagnosis in server.diagnoses if diagnosis.level != "ok"]
    log(
        "warning" if warnings else "info",
        "ready",
        partial(_for_a_person, server, settings, warnings),
        server=server.kind,
        address=server.origin,
        max_model_len=server.model_len,
        warnings=warnings or None,
    )
    if server.counter and server.counter.disagreement:
        log("warning", "local_tokenizer_off", reason=server.counter.disagreement)


def _for_a_person(server: Server, settings: Settings, warnings: list[str]) -> str:
    found = f"{server.title} at {server.origin}"
    if settings.shim:
        found = f"the decision shim, in front of {found}"
    names = list(server.models)[:_MOST_MODELS_NAMED]
    if more := len(server.models) - len(names):
        names.append(f"and {more} more")
    lines = [
        f"Ready. Found {found}, serving {', '.join(names) or 'no model that it lists'}.",
        f"Limits in force: {'; '.join(_limits(server, Policy(settings)))}.",
        *(f"Note: {warning}." for warning in warnings),
    ]
    return timed(*map(printable, lines))


def _limits(server: Server, policy: Policy) -> list[str]:
    lengths = [length for length in (server.model_len, policy.settings.max_model_len) if length]
    limits = ["each model's context length, which is read with each request"]
    if lengths:
        limits = [f"a context length of {min(lengths):,} tokens"]
    cap, total_cap = policy.caps()
    if cap != UNLIMITED:
        limits.append(f"at most {cap:,} tokens in a prompt (--cap)")
    if policy.settings.shim and total_cap != UNLIMITED:
        limits.append(f"at most {total_cap:,} in a decision (--total-cap)")
    state_limit, _ = server.limits.get("shim_record_tokens", (None, ""))
    if state_limit:
        limits.append(f"the shim's own {state_limit:,} for a state")
    if shapes := policy.hardware.shapes:
        sizes = ", ".join(f"{shape.prompt_length} + {shape.new_tokens}" for shape in shapes)
        limits.append(f"the warmup shapes {sizes}")
    if policy.hardware.block_size:
        limits.append(f"blocks of {policy.hardware.block_size} tokens")
    return limits
