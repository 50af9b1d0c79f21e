"""Anthropic's /v1/messages, counted by the server's own count_tokens route."""

from typing import Any

from admission.apis.reading import integer, objects
from admission.core.errors import uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk
from admission.counting.prompts import COUNT_TOKENS, Chat

_RENDERED_FIELDS = (
    "messages",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
    "chat_template_kwargs",
)


def read(body: JsonObject) -> Job[Chat]:
    """Read a request to /v1/messages."""
    objects(body.get("messages"), "messages")
    tools = objects(body["tools"], "tools") if body.get("tools") else []
    for tool in tools:
        if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
            raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
    request = {name: body[name] for name in _RENDERED_FIELDS if name in body}
    return Job([Chat(request, COUNT_TOKENS)], "messages", _output(body), model=body.get("model"))


def has_image(request: JsonObject) -> bool:
    return any(_has_image(turn.get("content")) for turn in request["messages"])


def _has_image(content: Any) -> bool:
    if not isinstance(content, list):
        return False
    blocks = [block for block in content if isinstance(block, dict)]
    return any(block.get("type") == "image" or _has_image(block.get("content")) for block in blocks)


def _output(body: JsonObject) -> OutputAsk:
    floor = integer(body, "min_tokens") or 0
    floor_param = "min_tokens"
    thinking = body.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type") == "enabled":
        # vLLM wants the limit strictly above the budget.
        above_the_budget = (integer(thinking, "budget_tokens") or 0) + 1
        if above_the_budget >= floor:
            floor = above_the_budget
            floor_param = "thinking.budget_tokens"
    tokens = integer(body, "max_tokens")
    return OutputAsk("max_tokens", tokens, floor=floor, floor_param=floor_param)
