"""Anthropic's /v1/messages, counted by the server's own count_tokens route."""

from admission.core.errors import uncountable
from admission.core.job import Job
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputAsk
from admission.tokenizer.prompts import Chat
from admission.wire.conversations import check_blocks
from admission.wire.reading import integer, objects

_RENDERED_FIELDS = (
    "messages",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
    "chat_template_kwargs",
)
# The blocks that vLLM reads, by where they stand. It rejects or drops any other.
# A redacted_thinking block is encrypted, so no model that runs here could read it.
_VLLM_READS = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": ("text", "image", "tool_result", "redacted_thinking"),
    "assistant": ("text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"),
    "tool_result": ("text", "image", "tool_reference"),
}


def read(body: JsonObject) -> Job[Chat]:
    check_blocks(body, _VLLM_READS)
    for tool in objects(body["tools"], "tools") if body.get("tools") else ():
        if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
            raise uncountable("tools", "a server-side tool adds to the prompt as it runs")
    request = {name: body[name] for name in _RENDERED_FIELDS if name in body}
    prompt = Chat(request, "/v1/messages/count_tokens")
    return Job([prompt], "messages", _output(body), model=body.get("model"))


def _output(body: JsonObject) -> OutputAsk:
    floors = [(integer(body, "min_tokens") or 0, "min_tokens")]
    thinking = body.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type") == "enabled":
        # vLLM wants the limit strictly above the budget.
        floors.append(((integer(thinking, "budget_tokens") or 0) + 1, "thinking.budget_tokens"))
    floor, floor_param = max(floors)
    return OutputAsk("max_tokens", integer(body, "max_tokens"), None, floor, floor_param)
