"""The coding agents that `run --agent` sets up, from outside and for one run only."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from admission.commands import rehearsal
from admission.commands.blindspots import judge_sample, scope_of, why_no_tools
from admission.commands.child import Child
from admission.commands.rehearsal import Extra, Rehearsal
from admission.core.errors import BadSetting
from admission.core.server import Server
from admission.core.unread import Place
from admission.gate.gate import Gate


class Seat(NamedTuple):
    """What an agent is told."""

    url: str
    model: str
    window: int
    # What the model would not see, and the agent must therefore not send.
    unseen: Collection[Extra]
    # The run's own folder, for any file that the agent must be given.
    folder: Path

    @property
    def output(self) -> int:
        return min(self.window // 8, 8192)


# The arguments that go before the user's own, and the variables.
SetUp = tuple[list[str], dict[str, str]]


@dataclass(frozen=True)
class Agent:
    """What one coding agent needs, and how it is set up."""

    # Its own instructions and tools, with room for a turn and an answer.
    least_window: int
    set_up: Callable[[Seat], SetUp]
    rehearsal: Rehearsal
    sends_tools: bool = True


# Each of these settings adds tools of the type `namespace`.
_CODEX_NAMESPACES = (
    "features.apps",
    "features.goals",
    "features.multi_agent",
    "tools.experimental_request_user_input.enabled",
)
# Claude Code sends these files to the model as images or documents.
_VIEWED_SUFFIXES = ("png", "jpg", "jpeg", "gif", "webp", "pdf")


def _codex(seat: Seat) -> SetUp:
    provider = f'{{name="proxy",base_url="{seat.url}/v1",env_key="PROXY_API_KEY"}}'
    config = {
        "model_provider": "admission",
        "model_providers.admission": provider,
        "model_context_window": seat.window,
        # It never compacts on a refusal, and its own threshold leaves no room for the summary.
        "model_auto_compact_token_limit": seat.window * 7 // 10,
        # A server that ran the search would add to the prompt after it was counted.
        "web_search": "disabled",
    }
    switched_off: list[str] = []
    if Extra.NAMESPACES in seat.unseen:
        switched_off += _CODEX_NAMESPACES
    if Extra.IMAGES in seat.unseen:
        switched_off.append("features.view_image")
    arguments = ["-m", seat.model]
    for key, value in (dict.fromkeys(switched_off, "false") | config).items():
        arguments += ["-c", f"{key}={value}"]
    return arguments, {}


def _claude(seat: Seat) -> SetUp:
    # It picks other models for small jobs.
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS"))
    arguments = []
    if Extra.IMAGES in seat.unseen:
        # This flag takes every word up to the next flag, so it must come before --model.
        arguments = ["--disallowedTools", *(f"Read(//**/*.{end})" for end in _VIEWED_SUFFIXES)]
    variables = dict.fromkeys(tiers, seat.model)
    variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(seat.window)
    variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(seat.output)
    return [*arguments, "--model", seat.model], variables


def _opencode(seat: Seat) -> SetUp:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{seat.url}/v1", "apiKey": "{env:PROXY_API_KEY}"},
        "models": {seat.model: {"limit": {"context": seat.window, "output": seat.output}}},
    }
    model = f"admission/{seat.model}"
    config = {"model": model, "small_model": model, "provider": {"admission": provider}}
    if Extra.KEPT_TURNS in seat.unseen:
        config["compaction"] = {"tail_turns": 0}
    return [], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}


def _aider(seat: Seat) -> SetUp:
    sizes = {"max_input_tokens": seat.window, "max_output_tokens": seat.output}
    # The user's own --model comes later and wins, and may name any of these providers.
    metadata = {
        f"{provider}/{seat.model}": {"litellm_provider": provider, "mode": "chat", **sizes}
        for provider in ("openai", "ollama", "ollama_chat")
    }
    path = seat.folder / "aider-models.json"
    path.write_text(json.dumps(metadata), encoding="utf-8")
    options = {
        "--model": f"openai/{seat.model}",
        "--model-metadata-file": path,
        "--max-chat-history-tokens": seat.window // 4,
        # A .env file overrides the variables that aider inherits, but not these two flags.
        "--openai-api-base": f"{seat.url}/v1",
        "--set-env": f"OLLAMA_API_BASE={seat.url}",
    }
    arguments = [f"{flag}={value}" for flag, value in options.items()]
    return [*arguments, "--no-show-model-warnings"], {}


AGENTS = {
    "codex": Agent(12_000, _codex, rehearsal.CODEX),
    # It keeps 13,000 tokens free, and gives up if it must compact at every turn.
    "claude": Agent(32_000, _claude, rehearsal.CLAUDE_CODE),
    "opencode": Agent(12_000, _opencode, rehearsal.OPENCODE),
    "aider": Agent(4_000, _aider, rehearsal.AIDER, sends_tools=False),
}


async def seat_agent(gate: Gate, child: Child, url: str, model: str | None, folder: Path) -> Child:
    """Set a coding agent up for the model. Any other command gets only the proxy's address."""
    program, *own_arguments = child.command
    name = Path(program).stem.lower()
    agent = AGENTS.get(name)
    if agent is None:
        return child
    model = model or _only_model(gate.watch.state.server)
    scope = await scope_of(gate, model)
    if scope.limit < agent.least_window:
        raise BadSetting(
            f"{name} needs {agent.least_window} tokens of context, and {model} has {scope.limit}. "
            + scope.advice(agent.least_window)
        )
    if agent.sends_tools and (why := await why_no_tools(gate, {"model": model})):
        raise BadSetting(f"{name} needs tools, and {why}")
    if lost := await _lost_places(gate, agent.rehearsal, model):
        raise BadSetting(
            f"{model} would never see what {name} sends in these places: {', '.join(lost)}. "
            "Choose a model whose chat template prints them, or accept the loss with "
            f"--allow-unread {','.join(lost)}"
        )
    unseen = await _unseen_extras(gate, agent.rehearsal, model)
    arguments, variables = agent.set_up(Seat(url, model, scope.limit, unseen, folder))
    return Child([program, *arguments, *own_arguments], child.env | variables)


async def _lost_places(gate: Gate, rehearsed: Rehearsal, model: str) -> list[Place]:
    """Give the places in which the agent's own requests would be refused as unread."""
    lost: set[Place] = set()
    for request in rehearsed.essentials:
        verdict = await judge_sample(gate, rehearsed.api, {"model": model, **request})
        lost.update(verdict.unread)
    return sorted(lost - gate.policy.allowed_unread)


async def _unseen_extras(gate: Gate, rehearsed: Rehearsal, model: str) -> list[Extra]:
    """Give the extras that would go unread, or that the server would reject."""
    unseen = []
    for extra, request in rehearsed.extras.items():
        verdict = await judge_sample(gate, rehearsed.api, {"model": model, **request})
        if verdict.refusal:
            unseen.append(extra)
    return unseen


def _only_model(server: Server) -> str:
    if not server.models or (len(server.models) > 1 and not server.model_len):
        listed = ", ".join(server.models) or "none"
        raise BadSetting(f"choose a model with --model; {server.title} lists {listed}")
    return next(iter(server.models))
