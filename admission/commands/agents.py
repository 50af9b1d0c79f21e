"""The coding agents that `run --agent` sets up, from outside and for one run only."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from admission.commands.blindspots import why_no_tools
from admission.commands.child import Child
from admission.core.errors import BadSetting
from admission.core.server import Server
from admission.gate import Gate


class Seat(NamedTuple):
    """What an agent is told."""

    url: str
    model: str
    window: int

    @property
    def output(self) -> int:
        return min(self.window // 8, 8192)


# The arguments that go before the user's own, and the variables.
SetUp = tuple[list[str], dict[str, str]]


@dataclass(frozen=True)
class Agent:
    # Its own instructions and tools, with room for a turn and an answer.
    least_window: int
    set_up: Callable[[Seat], SetUp]
    sends_tools: bool = True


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
    return ["-m", seat.model, *(w for key, to in config.items() for w in ("-c", f"{key}={to}"))], {}


def _claude(seat: Seat) -> SetUp:
    # It picks other models for small jobs.
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS"))
    return ["--model", seat.model], dict.fromkeys(tiers, seat.model) | {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(seat.window),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(seat.output),
    }


def _opencode(seat: Seat) -> SetUp:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{seat.url}/v1", "apiKey": "{env:PROXY_API_KEY}"},
        "models": {seat.model: {"limit": {"context": seat.window, "output": seat.output}}},
    }
    models = dict.fromkeys(("model", "small_model"), f"admission/{seat.model}")
    return [], {
        "OPENCODE_CONFIG_CONTENT": json.dumps(models | {"provider": {"admission": provider}})
    }


def _aider(seat: Seat) -> SetUp:
    history = "--max-chat-history-tokens", str(seat.window // 4)
    return ["--model", f"openai/{seat.model}", *history, "--no-show-model-warnings"], {}


AGENTS = {
    "codex": Agent(12_000, _codex),
    # It keeps 13,000 tokens free, and gives up if it must compact at every turn.
    "claude": Agent(32_000, _claude),
    "opencode": Agent(12_000, _opencode),
    "aider": Agent(4_000, _aider, sends_tools=False),
}


async def seat_agent(gate: Gate, child: Child, url: str, model: str | None) -> Child:
    """A command that is not in the table gets only the proxy's address."""
    program, *own = child.command
    if not (agent := AGENTS.get(name := Path(program).stem.lower())):
        return child
    model = model or _only_model(gate.watch.state.server)
    scope = await gate.scope_of(model)
    if scope.limit < agent.least_window:
        raise BadSetting(
            f"{name} needs {agent.least_window} tokens of context, and {model} has {scope.limit}. "
            + scope.cure(agent.least_window)
        )
    if agent.sends_tools and (why := await why_no_tools(gate, {"model": model})):
        raise BadSetting(f"{name} needs tools, and {why}")
    arguments, variables = agent.set_up(Seat(url, model, scope.limit))
    return Child([program, *arguments, *own], child.env | variables)


def _only_model(server: Server) -> str:
    if not server.models or (len(server.models) > 1 and not server.model_len):
        listed = ", ".join(server.models) or "none"
        raise BadSetting(f"choose a model with --model; {server.title} lists {listed}")
    return next(iter(server.models))
