"""Arbitrary JSON, and sound requests with some of their parts replaced by it."""

import copy
import json

from hypothesis import strategies as st

from tests.support.requests import RECORDED, decision

_NAMES = """
    model messages prompt input state questions role content type text tools function name
    arguments tool_calls reasoning reasoning_content max_tokens max_completion_tokens
    max_output_tokens min_tokens truncate_prompt_tokens truncation chat_template_kwargs
    add_special_tokens thinking add_generation_prompt continue_final_message documents
    reasoning_effort logits_processors system kv_transfer_params instructions criteria images
    status call_id output summary padding stream user assistant tool message function_call
    function_call_output namespace custom noul score
"""
_words = st.sampled_from(_NAMES.split())
_scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | _words
    | st.text(max_size=8)
    | st.sampled_from(["\ud800", "12", "a " * 300, 10**30])
)
any_json = st.recursive(
    _scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_words, inner, max_size=3),
    max_leaves=6,
)

_TURNS = [{"role": "user", "content": "Hi"}]
_CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
_SOUND = {
    "/v1/chat/completions/batch": [{"messages": [_TURNS, _TURNS], "max_tokens": 1}],
    "/v1/responses": [
        {
            "input": [
                *_TURNS,
                _CALL,
                {"type": "function_call_output", "call_id": "c", "output": "1"},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": {}}],
            "max_output_tokens": 1,
        }
    ],
    "/v1/decisions": [
        {
            "model": "smol",
            "input": "Hi",
            "questions": [{"type": "predicate", "instructions": "So?"}],
        }
    ],
    **{path: [decision({"a": [1]}, 3)] for path in ("/v1/systemone", "/api/alpha/decisions")},
    **{
        path: [{"input": ["a", "b"]}, {"input": [[1]]}, {"messages": _TURNS}]
        for path in ("/v1/embeddings", "/pooling", "/classify")
    },
}

ROUTES = sorted({*_SOUND, *(case["path"] for case in RECORDED)})


def damaged_requests(path):
    return damaged(_SOUND.get(path, []) + [one["body"] for one in RECORDED if one["path"] == path])


@st.composite
def damaged(draw, sound):
    root = [json.loads(json.dumps(draw(st.sampled_from(sound))))]
    for _ in range(draw(st.integers(0, 3))):
        holder, key = draw(st.sampled_from(list(_places(root))))
        if isinstance(holder, dict) and draw(st.booleans()):
            key = draw(_words)
        holder[key] = copy.deepcopy(draw(any_json))
    return json.dumps(root[0]).encode()


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
