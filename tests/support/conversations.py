"""Hypothesis strategies for a conversation, in each of the three APIs that take one."""

import json

from hypothesis import strategies as st

texts = st.sampled_from(
    ["Hi", " spaced \n", "東京 🌍", 'a "quoted" <b>', "<|im_end|>", "12345", "x\n\ny", "Done."]
)
# vLLM strips this line from a system prompt, in some of its forms with all that follows.
system_texts = texts | st.just("x-anthropic-billing-header: cch=0;\nBe brief.")
maybe_empty = texts | st.just("")
names = st.sampled_from(["add", "get_weather"])
efforts = st.sampled_from(["none", "low", "high"])
objects = st.sampled_from([{}, {"b": 1, "a": "é"}, {"nested": {"z": [1.5, None]}}])
arguments = objects.map(json.dumps) | st.sampled_from(['{"b":1}', "", "{broken", "[1]"])
schemas = st.sampled_from(
    [
        {"type": "object", "properties": {}},
        {"required": ["z"], "properties": {"z": {"type": "string"}}, "type": "object"},
    ]
)
kwargs = st.sampled_from([{"enable_thinking": False}, {"enable_thinking": True}, {"foo": "bar"}])


def record(optional=None, **required):
    """An object whose keys come in any order. Plain values stand for themselves."""
    fields = {
        key: one if isinstance(one, st.SearchStrategy) else st.just(one)
        for key, one in required.items()
    }
    made = st.fixed_dictionaries(fields, optional=optional or {})
    return made.flatmap(lambda one: st.permutations(list(one.items())).map(dict))


def some(item, least=1):
    return st.lists(item, min_size=least, max_size=3)


def history(first, later):
    return st.builds(lambda one, rest: [one, *rest], first, st.lists(later, max_size=5))


_content = maybe_empty | some(record(type="text", text=maybe_empty))
_function = record(
    {"description": texts, "parameters": schemas, "strict": st.booleans()}, name=names
)
_call = record(id="call_1", type="function", function=record(name=names, arguments=arguments))
_user = record(role="user", content=_content)
_turn = st.one_of(
    _user,
    record(
        {"name": names}, role=st.sampled_from(["user", "system", "developer"]), content=_content
    ),
    record(
        {"reasoning": texts | st.none(), "reasoning_content": texts, "tool_calls": some(_call, 0)},
        role="assistant",
        content=_content | st.none(),
    ),
    record(role="tool", tool_call_id="call_1", content=_content),
)
_cached = {"cache_control": st.just({"type": "ephemeral"})}
_plain_options = {
    "tools": some(record(_cached, type="function", function=_function), 0),
    "add_special_tokens": st.booleans(),
}
_other_options = {
    "reasoning_effort": efforts,
    "chat_template_kwargs": kwargs,
    "documents": some(record(title=texts, text=texts)),
    "response_format": st.just({"type": "json_object"}),
    "add_generation_prompt": st.booleans(),
}
chats = st.one_of(
    record(_plain_options, model="smol", messages=history(_user, _turn)),
    record(_plain_options | _other_options, model="smol", messages=history(_user, _turn)),
    record(
        model="smol",
        messages=st.tuples(_user, record(role="assistant", content="One, two")).map(list),
        continue_final_message=True,
        add_generation_prompt=False,
    ),
)

_input = texts | some(record(type="input_text", text=texts))
_flat_tool = record(
    {"description": texts, "strict": st.booleans()}, type="function", name=names, parameters=schemas
)
_namespace = record(type="namespace", name="crm", description=texts, tools=some(_flat_tool))
_search = {"call_id": "c3", "execution": "client", "status": "completed"}
_asked = record(
    {"type": st.just("message")},
    role=st.sampled_from(["user", "system", "developer"]),
    content=_input,
)
_item = st.one_of(
    _asked,
    record(role="assistant", content=texts),
    record(
        {"id": st.just("msg_1"), "status": st.sampled_from(["completed", "incomplete"])},
        type="message",
        role="assistant",
        content=record(type="output_text", text="So far", annotations=[]).map(lambda part: [part]),
    ),
    record(
        {"content": record(type="reasoning_text", text=texts).map(lambda part: [part])},
        type="reasoning",
        id="rs_1",
        summary=st.lists(record(type="summary_text", text=texts), max_size=1),
    ),
    record(
        {"namespace": st.just("crm")},
        type="function_call",
        call_id="c1",
        name=names,
        arguments=arguments,
    ),
    record(type="function_call_output", call_id="c1", output=_input),
    record(type="custom_tool_call", call_id="c2", name="shell", input=texts),
    record(type="custom_tool_call_output", call_id="c2", output=texts),
    record(type="additional_tools", role="developer", tools=some(_flat_tool | _namespace)),
    record(type="tool_search_call", arguments=objects, **_search),
    record(type="tool_search_output", tools=some(_flat_tool | _namespace, 0), **_search),
)
_other_tool = record(type="web_search") | record(
    type="tool_search", execution="client", description=texts, parameters=schemas
)
responses = record(
    {
        "instructions": maybe_empty,
        "tools": some(_flat_tool | _namespace | _other_tool, 0),
        "reasoning": record(effort=efforts),
        "chat_template_kwargs": kwargs,
    },
    model="smol",
    input=texts | history(_asked, _item),
)

_block = record(type="text", text=texts)
_says = record(role="user", content=texts | some(_block))
_exchange = st.one_of(
    _says,
    record(
        role="user",
        content=some(record(type="tool_result", tool_use_id="t1", content=texts | some(_block))),
    ),
    record(
        role="assistant",
        content=some(
            _block
            | record(type="thinking", thinking=texts, signature="s")
            | record(type="tool_use", id="t1", name=names, input=objects)
        ),
    ),
)
messages = record(
    {
        "system": system_texts | some(record(type="text", text=system_texts)),
        "tools": some(record({"description": texts}, name=names, input_schema=schemas)),
        "thinking": st.sampled_from(
            [{"type": "disabled"}, {"type": "enabled", "budget_tokens": 1024}]
        ),
        "output_config": record(effort=st.sampled_from(["low", "high"])),
        "chat_template_kwargs": kwargs,
    },
    model="smol",
    max_tokens=2000,
    messages=history(_says, _exchange),
)
