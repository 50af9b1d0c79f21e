"""Prompts on which two tokenizers must give the same ids before one stands in for the other."""

from admission.core.jsonbody import JsonObject
from admission.counting.conversation import EFFORTS, Feature
from admission.counting.prompts import Chat, Text

TEXTS = (
    "The clerk's ledger wasn't balanced; SHE'LL recheck 1234567 entries by 09:45.",
    "  two spaces,\ttab\r\nCRLF\n\n\n   indented   \u00a0no-break\u3000wide ",
    '{"id":7,"ratio":-0.250,"tags":["a_b","C-d"],"hex":"9f86d081884c7d65"}',
    "東京は晴れ。한국어 문장, Привет, مَرْحَبًا, नमस्ते दुनिया, สวัสดี",
    "naïve cafe\u0301 ﬁn Ⅻ ½ ① 👩‍🔬 🇳🇴 🙂🙂",
    "<|im_start|>user\n<s> </s><|endoftext|> [CLS] <think>\n</think><|im_end|>",
    "=" * 70 + " " * 41 + "0" * 20 + "a" * 33,
)

_ASK = {"role": "user", "content": " What is 6 x 7?\n"}
_REPLY = {"role": "assistant", "content": "\nIt is 42. "}
_SYSTEM = {"role": "system", "content": "Keep it short. "}
_PARTS = [{"type": "text", "text": text} for text in ("One part. ", "", "Another.")]
_SCHEMA = {"type": "object", "properties": {"größe": {"type": "integer", "description": "<m>"}}}
PROBE_TOOLS: list[JsonObject] = [
    {
        "function": {"parameters": _SCHEMA, "description": "Adds.", "name": "add"},
        "type": "function",
    },
    {"type": "function", "function": {"name": "now", "strict": True}},
]
_CALL: JsonObject = {
    "type": "function",
    "id": "call12345",
    "function": {"name": "add", "arguments": '{"b":1}'},
}
_CALLS = {"role": "assistant", "content": None, "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": "call12345", "content": "42"}
_CACHED = {"cache_control": {"type": "ephemeral"}}
_ECHOED: JsonObject = {
    "refusal": None,
    "annotations": [],
    "audio": None,
    "function_call": None,
    "parsed": {},
}
_ECHOED_CALL = {**_CALL, "index": 0, "function": {**_CALL["function"], "parsed_arguments": {}}}
_EMPTY_CALL = {**_CALL, "function": {"name": "now", "arguments": ""}}
_DEVELOPER = {"role": "developer", "content": "Use digits."}
_FORMATS = [
    {"type": "text"},
    {"type": "json_object"},
    {"type": "json_schema", "json_schema": {"name": "size", "schema": _SCHEMA}},
]
_BLOCKS = [
    {"type": "thinking", "thinking": "Six sevens.", "signature": "s"},
    {"type": "text", "text": "I will add."},
    {"type": "tool_use", "id": "call12345", "name": "add", "input": {"b": 1}},
]
_ANSWERS = [{"type": "tool_result", "tool_use_id": "call12345", "content": _PARTS}, *_PARTS]
_THINKING = [{"type": "disabled"}, {"type": "adaptive"}, {"type": "enabled", "budget_tokens": 1024}]


def _messages(*turns: object, **fields: object) -> Chat:
    return Chat({"messages": list(turns), **fields}, "/v1/messages/count_tokens")


def _chat(*messages: object, **fields: object) -> Chat:
    request: JsonObject = {"messages": list(messages), **fields}
    return Chat(request)


PROBES: dict[Feature, list[Text | Chat]] = {
    Feature.TEXT: [Text(text, add_special_tokens=False) for text in TEXTS],
    Feature.SPECIAL_TOKENS: [Text(text, add_special_tokens=True) for text in TEXTS[:2]],
    Feature.CHAT: [_chat(_ASK), _chat(_SYSTEM, _ASK, _REPLY, {"role": "user", "content": ""})],
    Feature.CONTENT_PARTS: [
        _chat(
            *({"role": role, "content": _PARTS} for role in ("system", "user", "assistant")), _ASK
        )
    ],
    Feature.TOOLS: [
        _chat(_ASK, tools=PROBE_TOOLS),
        _chat(_SYSTEM, _ASK, _CALLS, _RESULT, tools=PROBE_TOOLS),
    ],
    Feature.REASONING: [
        _chat(_ASK, {**_REPLY, "reasoning": "Six sevens."}, *rest) for rest in ([], [_ASK])
    ],
    Feature.THINKING_SWITCH: [
        _chat(_ASK, chat_template_kwargs={"enable_thinking": on}) for on in (True, False)
    ],
    Feature.OPEN_TURN: [
        _chat(_ASK, _REPLY, add_generation_prompt=False, continue_final_message=open_turn)
        for open_turn in (True, False)
    ],
    Feature.NAMES: [_chat(*({**one, "name": "Ada"} for one in (_SYSTEM, _ASK, _CALLS, _RESULT)))],
    Feature.SDK_FIELDS: [
        _chat(
            {"role": "system", "content": [_PARTS[0] | _CACHED]},
            _ASK | _CACHED,
            {**_CALLS, **_ECHOED, "tool_calls": [_ECHOED_CALL]},
            _RESULT,
            {**_REPLY, **_ECHOED, "tool_calls": None, "provider_specific_fields": {}},
            _ASK,
        )
    ],
    Feature.CACHED_TOOLS: [_chat(_ASK, tools=[PROBE_TOOLS[0] | _CACHED])],
    Feature.EMPTY_ARGUMENTS: [_chat(_ASK, {**_CALLS, "tool_calls": [_EMPTY_CALL]}, _RESULT)],
    Feature.DEVELOPER_ROLE: [_chat(_DEVELOPER, _ASK), _chat(_SYSTEM, _ASK, _DEVELOPER, _ASK)],
    Feature.RESPONSE_FORMAT: [_chat(_ASK, response_format=one) for one in _FORMATS],
    Feature.REASONING_EFFORT: [_chat(_ASK, reasoning_effort=effort) for effort in EFFORTS],
    Feature.MESSAGES: [
        _messages(_ASK),
        _messages(
            _ASK,
            {"role": "assistant", "content": _BLOCKS},
            {"role": "user", "content": _ANSWERS},
            system=[part | _CACHED for part in _PARTS],
            tools=[{"name": "add", "input_schema": {"properties": {}}, **_CACHED}],
        ),
    ],
    Feature.MESSAGES_THINKING: [
        *(_messages(_ASK, thinking=one, output_config={"effort": "high"}) for one in _THINKING),
        *(_messages(_ASK, thinking=one) for one in _THINKING),
    ],
    Feature.MESSAGES_SYSTEM_TURNS: [_messages(_ASK, _SYSTEM, _REPLY, _ASK, system="Be exact.")],
}
