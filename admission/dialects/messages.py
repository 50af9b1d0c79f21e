"""Anthropic's /v1/messages, counted by vLLM's own count_tokens route."""

from admission.counting.prompts import Chat
from admission.dialects.job import Job, integer, objects
from admission.errors import uncountable
from admission.jsonbody import JsonObject
from admission.policy.output import OutputAsk

_RENDERED_FIELDS = (
    "messages",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
    "chat_template_kwargs",
)


def read(body: JsonObject) -> Job:
    objects(body.get("messages"), "messages")
    if body.get("tools"):
        for tool in objects(body["tools"], "tools"):
            if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
                raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
    request = {name: body[name] for name in _RENDERED_FIELDS if name in body}
    return Job([Chat(request, "/v1/messages/count_tokens")], "messages", _output(body))


def _output(body: JsonObject) -> OutputAsk:
    floors = [(integer(body, "min_tokens") or 0, "min_tokens")]
    thinking = body.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type") == "enabled":
        # vLLM wants the limit strictly above the budget.
        floors.append(((integer(thinking, "budget_tokens") or 0) + 1, "thinking.budget_tokens"))
    floor, floor_param = max(floors)
    return OutputAsk("max_tokens", integer(body, "max_tokens"), None, floor, floor_param)
