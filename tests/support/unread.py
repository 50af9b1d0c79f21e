"""Model-written requests with a text that a real server drops, and what the proxy must say of each.

A verdict is a list of the places in the header, or the path that a refusal names.
"""

import json

from tests.support.requests import CHAT, COMPLETIONS, chat, completion

_LONG = "word " * 100
_FIRST_SYSTEM = "{% if messages[0].role == 'system' %}S: {{ messages[0].content }} {% endif %}"
JINJA = {
    "own": None,
    "calls only": "{% for m in messages %}{{ m.content }} {{ m.tool_calls }}{% endfor %}",
    "two roles": _FIRST_SYSTEM + "{% for m in messages %}{% if m.role == 'user' %}"
    "U: {{ m.content }} {% elif m.role == 'assistant' %}"
    "A: {{ m.reasoning_content or '' }} {{ m.content or '' }} {% endif %}{% endfor %}A:",
    "first part": "{% for m in messages %}{% if m['role'] == 'system' %}"
    "{{ m['content'][0]['text'] }} {% else %}{% for p in m['content'] %}{{ p['text'] }} "
    "{% endfor %}{% endif %}{% endfor %}A:",
}
GO = {
    "agent": "{{ .System }} {{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}"
    '{{ if eq .Role "user" }} U: {{ .Content }}{{ else if eq .Role "tool" }} T: {{ .Content }}'
    '{{ else if eq .Role "assistant" }} A: {{ if .Content }}{{ .Content }}{{ else if .ToolCalls }}'
    "{{ range .ToolCalls }}{{ .Function.Name }} {{ .Function.Arguments }}{{ end }}{{ end }}"
    "{{ end }}{{ end }} A:",
    "turns": "{{ if .System }}S: {{ .System }} {{ end }}U: {{ .Prompt }} A: {{ .Response }}",
    "bare": "{{ .Prompt }}",
    "fill": "{{ if .Suffix }}<p>{{ .Prompt }}<s>{{ .Suffix }}<m>"
    "{{ else }}{{ .System }} {{ .Prompt }}{{ end }}",
    # As Ollama's own for Gemma 3, it prints the system prompt only with a first user message.
    "first system": '{{ range $i, $m := .Messages }}{{ if eq .Role "user" }}'
    "{{ if and (eq $i 1) $.System }}{{ $.System }} {{ end }}U: {{ .Content }}"
    '{{ else if eq .Role "assistant" }}A: {{ .Content }}{{ end }}{{ end }}',
}
# The same, but it prints a call that has text beside it.
GO["agent with calls"] = GO["agent"].replace(
    "{{ else if .ToolCalls }}", "{{ end }}{{ if .ToolCalls }}"
)


def said(role, content=_LONG, **fields):
    return {"role": role, "content": content, **fields}


def talk(*messages, **fields):
    return chat(messages=list(messages), max_tokens=1, **fields)


def _calls(arguments, content="", **fields):
    function = {"name": "save", "arguments": arguments}
    call = {"id": "c1", "type": "function", "function": function}
    return said("assistant", content, tool_calls=[call], **fields)


def _tool(description="Saves.", **properties):
    schema = {"type": "object", "properties": properties}
    function = {"name": "save", "description": description, "parameters": schema}
    return [{"type": "function", "function": function}]


_ASK, _BRIEF = said("user", "Well?"), said("system", "Be brief.")
_OK, _RESULT = said("tool", "ok", tool_call_id="c1"), said("tool", tool_call_id="c1")
_PARTS = [{"type": "text", "text": text} for text in ("Be brief.", _LONG)]
_DOCUMENTS = talk(_ASK, documents=[{"title": "a", "text": _LONG}])
_ONE_OF = {"oneOf": [{"type": "string", "description": _LONG}, {"type": "integer"}]}
_BILLING = "x-anthropic-billing-header: cc_version=2.1;"
_NATIVE = "/api/chat"
_SCHEMA = {"type": "object", "properties": {"size": {"type": "string", "description": _LONG}}}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": _SCHEMA}}
_TITLED = {"type": "object", "title": "Barn", "properties": {"size": {"default": "small"}}}
_TWO_SPEAKERS = talk(said("user", "Up.", name="Ada"), said("user", "Down.", name="Bo"))

# The template, the path, the body and the verdict.
ON_VLLM = {
    "a name": ("own", CHAT, talk(said("user", "Who?", name="Annabelle")), ["name"]),
    "two speakers": ("own", CHAT, _TWO_SPEAKERS, "messages[0].name"),
    "a name for each role": (
        "own",
        CHAT,
        talk(_ASK | {"name": "Ada"}, said("assistant", name="Bo"), _ASK | {"name": "Ada"}),
        ["name"],
    ),
    "the names of results": (
        "calls only",
        CHAT,
        talk(_ASK, _calls("{}"), _OK | {"name": "save"}, _OK | {"name": "load"}),
        ["name"],
    ),
    "past calls": (
        "own",
        CHAT,
        talk(_ASK, _calls(json.dumps({"a": _LONG})), _OK),
        "messages[1].tool_calls[0].function.name",
    ),
    "a required tool": ("own", CHAT, talk(_ASK, tools=_tool(), tool_choice="required"), "tools[0]"),
    "a tool that was called": (
        "calls only",
        CHAT,
        talk(_ASK, _calls("{}"), _OK, tools=_tool(description="")),
        "tools[0].function.name",
    ),
    "tools that may not be called": (
        "own",
        CHAT,
        talk(_ASK, tools=_tool(), tool_choice="none"),
        ["tools"],
    ),
    "a schema": ("own", CHAT, talk(_ASK, response_format=_FORMAT), "response_format.json_schema"),
    "a schema in a message too": (
        "own",
        CHAT,
        talk(said("user", f"Follow {json.dumps(_SCHEMA)}."), response_format=_FORMAT),
        ["schema"],
    ),
    "a schema with only titles": (
        "own",
        CHAT,
        talk(_ASK, response_format=_FORMAT | {"json_schema": {"name": "a", "schema": _TITLED}}),
        [],
    ),
    "a schema in a string": (
        "own",
        CHAT,
        talk(_ASK, structured_outputs={"json": json.dumps(_SCHEMA)}),
        "structured_outputs.json",
    ),
    "a schema on Responses": (
        "own",
        "/v1/responses",
        {"input": "Hi", "text": {"format": {"type": "json_schema", **_FORMAT["json_schema"]}}},
        "text.format.schema.properties.size.description",
    ),
    "a schema on Messages": (
        "own",
        "/v1/messages",
        talk(_ASK, output_config={"format": {"type": "json_schema", "schema": _SCHEMA}}),
        "output_config.format",
    ),
    "documents": ("own", CHAT, _DOCUMENTS, "documents[0]"),
    "a system part": (
        "first part",
        CHAT,
        talk(said("system", _PARTS), _ASK),
        "messages[0].content[1]",
    ),
    "a top-level system": ("own", CHAT, talk(_ASK, system=_LONG), "system"),
    "the same in a message": ("own", CHAT, talk(said("system"), _ASK, system=_LONG), []),
    "a message's images": ("own", CHAT, talk(_ASK | {"images": ["AAAA"]}), "messages[0].images[0]"),
    "a part's content": (
        "own",
        CHAT,
        talk(said("user", [_PARTS[0], {"type": "text", "content": _LONG}])),
        "messages[0].content[1]",
    ),
    "a billing header": (
        "own",
        "/v1/messages",
        talk(_ASK, system=[{"type": "text", "text": _BILLING}]),
        [],
    ),
    "lines after it": (
        "own",
        "/v1/messages",
        talk(_ASK, system=[{"type": "text", "text": f"{_BILLING}\n{_LONG}"}]),
        "system[0]",
    ),
    "metadata": ("own", CHAT, talk(_ASK | {"sent_at": "noon"}, user="ada", stop=["."]), []),
}
ON_LLAMA_CPP = {
    "a suffix": ("own", COMPLETIONS, completion("def f(", suffix=_LONG, max_tokens=1), "suffix"),
    "tools": ("own", CHAT, talk(_ASK, tools=_tool(_LONG)), "tools[0]"),
    "a schema": ("own", CHAT, talk(_ASK, response_format=_FORMAT), "response_format"),
    "its own field": ("own", "/completion", completion(json_schema=_SCHEMA), "json_schema"),
    "documents": ("own", CHAT, _DOCUMENTS, "documents[0]"),
    "a second system": ("two roles", CHAT, talk(_BRIEF, said("system"), _ASK), "messages[1]"),
    "a result": ("two roles", CHAT, talk(_ASK, _RESULT), "messages[1]"),
    "reasoning": (
        "two roles",
        CHAT,
        talk(_ASK, said("assistant", "So.", reasoning=_LONG), _ASK),
        ["reasoning"],
    ),
    "by its other name": (
        "two roles",
        CHAT,
        talk(_ASK, said("assistant", "So.", reasoning_content=_LONG), _ASK),
        [],
    ),
}
_LOOKING = said("assistant", "Looking.")
ON_OLLAMA = {
    "the role function": ("agent", _NATIVE, talk(_ASK, said("function")), "messages[1]"),
    "calls beside text": (
        "agent",
        _NATIVE,
        talk(_ASK, _calls({"a": _LONG}, "So."), _OK),
        "messages[1].tool_calls[0]",
    ),
    "calls alone": ("agent", _NATIVE, talk(_ASK, _calls({"a": _LONG}), _OK), []),
    "oneOf": ("agent", _NATIVE, talk(_ASK, tools=_tool(a=_ONE_OF)), "tools[0].function.parameters"),
    "titles and defaults": ("agent", _NATIVE, talk(_ASK, tools=_tool(a=_TITLED)), []),
    "a format": ("agent", _NATIVE, talk(_ASK, format=_SCHEMA), "format.properties.size"),
    "a developer": ("agent", CHAT, talk(said("developer"), _ASK), "messages[0]"),
    "a result": ("turns", _NATIVE, talk(_ASK, _LOOKING, said("tool"), _ASK), "messages[2]"),
    "a later system": (
        "first system",
        _NATIVE,
        talk(_ASK, _LOOKING, said("system"), _ASK),
        "messages[2]",
    ),
    "a top-level system": ("agent", _NATIVE, talk(_ASK, system=_LONG), "system"),
    "a system": ("bare", _NATIVE, talk(said("system"), _ASK), "messages[0]"),
    "a suffix": ("fill", "/api/generate", completion("def f(", suffix=_LONG), []),
    "with raw": ("fill", "/api/generate", completion("def f(", suffix=_LONG, raw=True), "suffix"),
}


def check_verdict(verdict, expected):
    if isinstance(expected, list):
        assert (verdict["admit"], verdict["unread"]) == (True, expected), verdict
    else:
        assert verdict["code"] == "truncation_refused", verdict
        assert f"`{expected}" in verdict["message"]
