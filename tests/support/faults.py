"""Model-written requests that are easy to get wrong, with what real vLLM makes of each.

The counts are for SmolLM2 under the probe template. A code stands for a refusal.
"""

from tests.support.agents import LS, SEARCH
from tests.support.requests import CHAT, COMPLETIONS, chat, completion

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def responses(given="hi", **fields):
    return {"model": "smol", "input": given, "max_output_tokens": 1, **fields}


def tool_result(*content):
    call = {"type": "tool_use", "id": "t", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": list(content)}
    turns = [("user", "Read it."), ("assistant", [call]), ("user", [result])]
    return chat(messages=[{"role": role, "content": said} for role, said in turns], max_tokens=1)


_HI = {"role": "user", "content": "hi"}
_WORDS = "word " * 300
_SLICED = "word " * 92 + "\x04" * 700_000 + " word" * 29
_DOCUMENT = {
    "type": "document",
    "source": {"type": "text", "media_type": "text/plain", "data": _WORDS},
}
_DONE = {"call_id": "c", "execution": "client", "status": "completed"}
_SEARCHED = [
    _HI,
    {"type": "tool_search_call", **_DONE, "arguments": {"query": "ls"}},
    {"type": "tool_search_output", **_DONE, "tools": [LS]},
]
_ADDED = [{"type": "additional_tools", "role": "developer", "tools": [LS]}, _HI]
_UNPRINTED = [_HI, {"role": "tool", "tool_call_id": "\ud83d", "content": "ok"}]
CUT = "truncation_refused"

# The path, the body, and the outcome on vLLM 0.32 and on 0.35. None is the server's own 400.
FAULTS = {
    "sliced by characters": (
        COMPLETIONS,
        completion(_SLICED, max_tokens=1, truncate_prompt_tokens=200, truncation_side="right"),
        CUT,
        CUT,
    ),
    "not sliced": (
        COMPLETIONS,
        completion(_SLICED, max_tokens=1, truncate_prompt_tokens=200),
        122,
        122,
    ),
    "a document in a result": (MESSAGES, tool_result(_DOCUMENT), CUT, CUT),
    "the same as text": (MESSAGES, tool_result({"type": "text", "text": _WORDS}), 348, 348),
    "web search": (RESPONSES, responses(tools=[LS, {"type": "web_search"}]), 53, 53),
    "additional tools": (RESPONSES, responses(_ADDED), 13, 53),
    "tool search": (RESPONSES, responses(tools=[LS, SEARCH]), 53, 103),
    "a search in the history": (RESPONSES, responses(_SEARCHED, tools=[SEARCH]), None, 137),
    "a harmless tokenize": (
        CHAT,
        chat("hi", max_tokens=1, chat_template_kwargs={"tokenize": False}),
        9,
        None,
    ),
    "a surrogate that is not printed": (CHAT, chat(messages=_UNPRINTED, max_tokens=1), 14, 14),
}
