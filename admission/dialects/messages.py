"""Anthropic's /v1/messages, counted by the server's own count_tokens route."""

from collections.abc import Collection
from typing import Any

from admission.counting.prompts import Chat
from admission.dialects import envelopes
from admission.dialects.reading import integer, objects
from admission.errors import dropped, uncountable
from admission.jsonbody import JsonObject
from admission.model import Api, Job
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
    return Job([prompt], "messages", _output(body), model=body.get("model"), needs_true_size=True)


def check_blocks(body: JsonObject, reads: dict[str, Any]) -> None:
    """Refuse any block that the server does not read. `reads` has their types, by place."""
    _check_list(body.get("system"), "system", reads["system"], reads)
    for index, turn in enumerate(objects(body.get("messages"), "messages")):
        if isinstance(blocks := turn.get("content"), list):
            known = reads.get(str(turn.get("role")), reads["user"])
            _check_list(blocks, f"messages[{index}].content", known, reads)


def _check_list(blocks: Any, where: str, known: Collection[str], reads: dict[str, Any]) -> None:
    for index, block in enumerate(blocks if isinstance(blocks, list) else ()):
        kind = block.get("type") if isinstance(block, dict) else None
        if kind not in known:
            what = f"it does not read a block of type {str(kind)[:50]!r} there"
            raise dropped(f"{where}[{index}]", what, "Send its content as a `text` block.")
        if kind == "tool_result":
            inside = f"{where}[{index}].content"
            _check_list(block.get("content"), inside, reads["tool_result"], reads)


def _output(body: JsonObject) -> OutputAsk:
    floors = [(integer(body, "min_tokens") or 0, "min_tokens")]
    thinking = body.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type") == "enabled":
        # vLLM wants the limit strictly above the budget.
        floors.append(((integer(thinking, "budget_tokens") or 0) + 1, "thinking.budget_tokens"))
    floor, floor_param = max(floors)
    return OutputAsk("max_tokens", integer(body, "max_tokens"), None, floor, floor_param)


API = Api(
    name="/v1/messages",
    envelope=envelopes.anthropic,
    read=read,
    content=("system", "messages", "tools"),
)
