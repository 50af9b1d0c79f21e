"""Lengthen one text of a request at a time, and hold the proxy to what the server's bill shows."""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass

from admission.core.unread import Place

ALLOW_ALL = ("--allow-unread", ",".join(Place))
# For a test of counts, under a template that prints no tools.
ALLOW_TOOLS = ("--allow-unread", "tools,tool_calls,schema")
_BILL = re.compile(
    r'"(prompt_tokens|input_tokens|prompt_eval_count|cache_read_input_tokens)": ?(\d+)'
)


@dataclass(eq=False)
class Text:
    place: str
    number: int
    # How it is written, with {} for the words.
    form: str = "{}"

    def spelled(self, longer):
        return self.form.replace("{}", f"word{self.number}" + "_and_more" * 8 * (self is longer))


class Maker:
    """Makes one request. Each method gives a body, in which every text is a Text."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.texts = []

    def text(self, place, form="{}"):
        self.texts.append(Text(place, len(self.texts), form))
        return self.texts[-1]

    def maybe(self, chance):
        return self._random.random() < chance

    def some(self, **fields):
        """Each field is a chance, and a function that makes its value."""
        return {name: make() for name, (chance, make) in fields.items() if self.maybe(chance)}

    def content(self, place, kind="text"):
        if kind is None or self.maybe(0.6):
            return self.text(place)
        return [{"type": kind, "text": self.text(place)} for _ in range(self._random.randint(1, 2))]

    def roles(self, *told):
        """`call` stands for a tool's call and its result."""
        roles = [role for role in (*told, "system") if self.maybe(0.4 if role in told else 0.1)]
        roles.append("user")
        for _ in range(self._random.randint(0, 2)):
            later = [self._random.choice(told)] if told and self.maybe(0.15) else []
            roles += ["call"] if self.maybe(0.5) else ["assistant", *later, "user"]
        return roles

    def function(self, schema_key="parameters"):
        described = {"type": "string", "description": self.text("tools")}
        given = {"oneOf": [described, {"type": "integer"}]} if self.maybe(0.3) else described
        schema = {"type": "object", "properties": {"at": given}}
        return {"name": self.text("tools"), "description": self.text("tools"), schema_key: schema}

    def schema(self):
        described = {"type": "string", "title": "At", "description": self.text("schema")}
        return {"type": "object", "properties": {"at": described}}

    def answer_format(self):
        return {"type": "json_schema", "json_schema": {"name": "a", "schema": self.schema()}}

    def chat(self, native=False):
        messages, kind = [], None if native else "text"
        for role in self.roles("system", "developer"):
            thought = (
                "thinking" if native else self._random.choice(["reasoning", "reasoning_content"])
            )
            extra = {thought: (0.4, lambda: self.text("reasoning"))}
            if role == "call":
                form = "{}" if native else '{"at": "{}"}'
                given = self.text("tool_calls", form)
                function = {"name": self.text("tool_calls")}
                function["arguments"] = {"at": given} if native else given
                call = {"id": "call12345", "function": function}
                said = self.text("assistant") if self.maybe(0.5) else ""
                calls = {"content": said, "tool_calls": [{"type": "function", **call}]}
                result = {
                    "tool_call_id": "call12345",
                    "content": self.content("tool_results", kind),
                }
                messages += [{"role": "assistant", **calls, **self.some(**extra)}]
                messages += [{"role": "tool", **result}]
            else:
                extra = extra if role == "assistant" else {"name": (0.5, lambda: self.text("name"))}
                messages += [
                    {"role": role, "content": self.content(role, kind), **self.some(**extra)}
                ]
        body = {"messages": messages, "max_tokens": 1} | self.some(
            tools=(0.6, lambda: [{"type": "function", "function": self.function()}]),
            documents=(0.15, lambda: [{"text": self.text("documents")}]),
            system=(0.1, lambda: self.text("system")),
        )
        if native:
            return body | self.some(format=(0.2, self.schema))
        if "tools" in body:
            return body | self.some(tool_choice=(0.2, lambda: "none"))
        return body | self.some(response_format=(0.4, self.answer_format))

    def ollama_chat(self):
        return self.chat(native=True) | {"stream": False, "options": {"num_predict": 1}}

    def completion(self):
        return {"prompt": self.text("user"), "max_tokens": 1} | self.some(
            suffix=(0.5, lambda: self.text("suffix")), system=(0.3, lambda: self.text("system"))
        )

    def ollama_generate(self):
        fixed = {"stream": False, "options": {"num_predict": 1}, "raw": self.maybe(0.2)}
        return self.completion() | fixed

    def responses(self):
        items = []
        for role in self.roles("developer", "system"):
            if role in ("assistant", "call") and self.maybe(0.4):
                thought = [{"type": "reasoning_text", "text": self.text("reasoning")}]
                items.append({"type": "reasoning", "id": "r", "summary": [], "content": thought})
            if role == "call":
                arguments = self.text("tool_calls", '{"at": "{}"}')
                called = {"name": self.text("tool_calls"), "arguments": arguments}
                result = {"output": self.content("tool_results", "input_text")}
                items.append({"type": "function_call", "call_id": "call12345", **called})
                items.append({"type": "function_call_output", "call_id": "call12345", **result})
            elif role == "assistant":
                texts = [self.text(role) for _ in range(1 + self.maybe(0.3))]
                parts = [{"type": "output_text", "text": one, "annotations": []} for one in texts]
                done = {"id": "m", "status": "completed", "content": parts}
                items.append({"type": "message", "role": role, **done})
            else:
                items.append({"role": role, "content": self.content(role, "input_text")})
        tools = [{"type": "function", **self.function()}] if self.maybe(0.6) else []
        if self.maybe(0.3):
            inner = [{"type": "function", **self.function()}]
            named = {"name": self.text("tools"), "description": ""}
            tools.append({"type": "namespace", **named, "tools": inner})
        told = self.some(instructions=(0.4, lambda: self.text("system")))
        if not tools and self.maybe(0.5):
            told["text"] = {"format": {"type": "json_schema", "name": "a", "schema": self.schema()}}
        return {
            "input": items,
            "max_output_tokens": 1,
            **told,
            **({"tools": tools} if tools else {}),
        }

    def messages(self):
        turns = []
        for role in self.roles():
            if role != "call":
                turns.append({"role": role, "content": self.content(role)})
                continue
            thoughts = range(self.maybe(0.4) + self.maybe(0.2))
            said = [{"type": "thinking", "thinking": self.text("reasoning")} for _ in thoughts]
            said += [{"type": "text", "text": self.text("assistant")}] if self.maybe(0.5) else []
            called = {"id": "call12345", "name": self.text("tool_calls")}
            called["input"] = {"at": self.text("tool_calls")}
            content = self.content("tool_results")
            if isinstance(content, list) and self.maybe(0.4):
                source = {
                    "type": "text",
                    "media_type": "text/plain",
                    "data": self.text("documents"),
                }
                content.append({"type": "document", "source": source})
            result = [{"type": "tool_result", "tool_use_id": "call12345", "content": content}]
            result += [{"type": "text", "text": self.text("user")}] if self.maybe(0.3) else []
            turns.append({"role": "assistant", "content": [*said, {"type": "tool_use", **called}]})
            turns.append({"role": "user", "content": result})
        return {"messages": turns, "max_tokens": 1} | self.some(
            system=(0.5, lambda: self.content("system")),
            tools=(0.6, lambda: [self.function("input_schema")]),
        )


MAKERS = {
    "/v1/chat/completions": Maker.chat,
    "/v1/completions": Maker.completion,
    "/v1/responses": Maker.responses,
    "/v1/messages": Maker.messages,
    "/api/chat": Maker.ollama_chat,
    "/api/generate": Maker.ollama_generate,
}


def spelled(request, longer=None):
    return json.dumps(request, default=lambda text: text.spelled(longer)).encode()


def billed(server, path, body):
    return bill_of(server.post(path, body))


def bill_of(reply):
    """Streamed or not. It is 0 for an answer that reports no usage."""
    found = dict(_BILL.findall(reply.body.decode()))
    return sum(map(int, found.values())) if reply.status == 200 else None


def _paths(value, path=""):
    if isinstance(value, Text):
        yield value, path.lstrip(".")
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(item, f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}")


def _is_loss(text, request):
    if text.place == "tools":
        return request.get("tool_choice") != "none"
    if text.place == "name":
        named = [message for message in request["messages"] if "name" in message]
        (role,) = [message["role"] for message in named if message["name"] is text]
        return [message["role"] for message in named].count(role) > 1
    return text.place != "reasoning"


def sweep(server, strict, lenient, path, seeds, *, bill=billed, fields=()):
    """`lenient` admits every place. It gives the number of texts that had each outcome."""
    outcomes = Counter()
    for seed in seeds:
        maker = Maker(f"{path} {seed}")
        request = {"model": "smol", **MAKERS[path](maker), **dict(fields)}

        def body(longer=None, request=request):
            return spelled(request, longer)

        if not (base := bill(server, path, body())):
            outcomes["rejected by the server"] += 1
            continue
        unread = [text for text in maker.texts if bill(server, path, body(text)) == base]
        lost = [text for text in unread if _is_loss(text, request)]
        verdict = lenient.post(f"/admission/check{path}", body()).json
        assert verdict["admit"], (verdict, body())
        assert verdict["total_tokens"] == base, (verdict, base, body())
        places = {text.place for text in unread}
        assert set(verdict["unread"]) == places, (verdict, unread, body())
        refusal = strict.post(f"/admission/check{path}", body()).json
        assert refusal["code"] == ("truncation_refused" if lost else None), (refusal, body())
        if lost:
            paths, named = dict(_paths(request)), re.search("`(.*?)`", refusal["message"])[1]
            assert any(paths[text].startswith(named) for text in lost), (refusal, lost, body())
            more = re.search(r"for (\d+) more", refusal["message"])
            assert len(lost) == 1 + int(more[1] if more else 0), (refusal, lost, body())
        read = len(maker.texts) - len(unread)
        outcomes.update({"read": read, "refused": len(lost), "no loss": len(unread) - len(lost)})
    return outcomes
