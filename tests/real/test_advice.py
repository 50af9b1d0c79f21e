"""Provoke each refusal that advises a change, make that very change, and get a whole answer.

The lengths and flags are read out of the refusal itself. `make test-gguf` runs this, and
test_advice_vllm.py follows the advice that is particular to vLLM.
"""

import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass, field, replace

import pytest

from tests.support import gguf
from tests.support.requests import CHAT
from tests.support.servers import words
from tests.test_docs import blocks

OLLAMA, CONTEXT = "0.24.0", 128
ASK = "Name three fruits."
LONG = f"{words(140)}\n\n{ASK}"
NATIVE, RESPONSES = "/api/chat", "/v1/responses"
# It prints the system message only when there are no tools, and never a name or a later one.
EITHER = (
    "{{ if .Tools }}Tools: {{ range .Tools }}{{ .Function.Name }}{{ end }}"
    "{{ else if .System }}{{ (index .Messages 0).Content }}{{ end }}{{ range .Messages }}"
    '{{ if eq .Role "user" "assistant" }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n'
    "{{ end }}{{ end }}<|im_start|>assistant\n"
)
CLOCK = [{"type": "function", "function": {"name": "clock"}}]
SCHEMA = {"type": "object", "properties": {"fruit": {"enum": ["fig"], "description": "A fruit."}}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


@dataclass(frozen=True)
class Attempt:
    """A request, and the proxy's flags."""

    body: dict = field(default_factory=dict)
    path: str = CHAT
    flags: tuple = ()
    headers: dict = field(default_factory=dict)

    def with_fields(self, **fields):
        return replace(self, body=self.body | fields)

    def with_flags(self, flags):
        return replace(self, flags=(*self.flags, *shlex.split(flags)))

    async def send(self, serve, server):
        body = {"model": "smol", "temperature": 0, "stream": False}
        if self.path != RESPONSES:
            body["messages"] = [said("user", ASK)]
        if self.path == NATIVE:
            body["options"] = {"temperature": 0}
        proxy = await serve(server, *self.flags)
        return await proxy.post(self.path, body | self.body, self.headers)

    async def advice(self, serve, server, pattern):
        """Give the match for a pattern in the refusal."""
        reply = await self.send(serve, server)
        assert reply.code, reply.body
        found = re.search(pattern, reply.message)
        assert found, reply.message
        return found

    async def check_whole(self, serve, server):
        reply = await self.send(serve, server)
        assert reply.status == 200, reply.body
        text = reply.body.decode()
        assert re.search(
            r'"(finish_reason|done_reason|status)": ?"(stop|completed|tool_calls)"', text
        ), text


TOO_LONG = Attempt({"messages": [said("user", LONG)]})
ROOMY = {"model": "either"}
SYSTEM_BESIDE_TOOLS = Attempt(
    ROOMY | {"tools": CLOCK, "messages": [said("system", "Be brief."), said("user", ASK)]}
)
HISTORY = [said("user", "Hi"), said("assistant", "Hello."), said("user", ASK)]


def with_flags(attempt, found):
    return attempt.with_flags(found[1])


def asking(text):
    return lambda attempt, found: attempt.with_fields(messages=[said("user", text)])


# The attempt that is refused, the advice in its refusal, and how that is followed.
CASES = {
    "options": (
        replace(TOO_LONG, path=NATIVE),
        r'send "options": (\{.*?\})',
        lambda attempt, found: attempt.with_fields(
            options=json.loads(found[1]) | {"temperature": 0}
        ),
    ),
    "the cap": (Attempt(ROOMY, flags=("--cap", 5)), r"with (--cap auto)", with_flags),
    "the proxy's own length": (
        Attempt(ROOMY, flags=("--max-model-len", 5)),
        r"own --max-model-len .* leave it out",
        lambda attempt, found: replace(attempt, flags=()),
    ),
    "a lower output limit": (
        Attempt(ROOMY | {"max_tokens": 9000}, flags=("--excess-max-tokens", "refuse")),
        r"available_tokens: (\d+)",
        lambda attempt, found: attempt.with_fields(max_tokens=int(found[1])),
    ),
    "clamping": (
        Attempt(ROOMY | {"max_tokens": 9000}, flags=("--excess-max-tokens", "refuse")),
        r"with (--excess-max-tokens clamp)",
        with_flags,
    ),
    "a first system message": (
        SYSTEM_BESIDE_TOOLS,
        r"unread\. Put the text in a user message\. To accept",
        asking(f"Be brief. {ASK}"),
    ),
    "accepting a loss": (SYSTEM_BESIDE_TOOLS, r"with (--allow-unread \w+)", with_flags),
    "a later system message": (
        Attempt(ROOMY | {"messages": [*HISTORY[:2], said("system", "Be brief."), HISTORY[2]]}),
        r"one system message at the start",
        lambda attempt, found: attempt.with_fields(
            messages=[said("system", "Be brief."), *HISTORY]
        ),
    ),
    "a developer message": (
        Attempt(ROOMY | {"messages": [said("developer", "Be brief."), said("user", ASK)]}),
        r"the role `(system)`",
        lambda attempt, found: attempt.with_fields(
            messages=[said(found[1], "Be brief."), said("user", ASK)]
        ),
    ),
    "speakers": (
        Attempt(
            ROOMY | {"messages": [said("user", "Hi", name="Ada"), said("user", ASK, name="Bo")]}
        ),
        r"name in the message's `content`",
        asking(f"Ada: Hi\nBo: {ASK}"),
    ),
    "a schema": (
        Attempt(ROOMY | {"format": SCHEMA | {"required": ["fruit"]}}, NATIVE),
        r"put the schema or its descriptions in a message too",
        asking(f"{ASK} {json.dumps(SCHEMA)}"),
    ),
    "a tool's result": (
        Attempt(
            ROOMY | {"messages": [said("user", "Hi"), said("tool", "Noon."), said("user", ASK)]}
        ),
        r"Use a model whose template prints tool results",
        lambda attempt, found: attempt.with_fields(model="roomy"),
    ),
    "a model that takes no tools": (
        Attempt({"model": "toolless", "tools": CLOCK}),
        r"make one with a TEMPLATE that uses \.Tools",
        lambda attempt, found: attempt.with_fields(model="manual"),
    ),
    "item_reference": (
        Attempt(
            ROOMY | {"input": [HISTORY[0], {"type": "item_reference", "id": "m"}, HISTORY[2]]},
            RESPONSES,
        ),
        r"send the items themselves, as clients do with `store: false`",
        lambda attempt, found: attempt.with_fields(input=HISTORY, store=False),
    ),
    "previous_response_id": (
        Attempt(ROOMY | {"input": ASK, "previous_response_id": "r"}, RESPONSES),
        r"send it in `input`",
        lambda attempt, found: attempt.with_fields(input=HISTORY, previous_response_id=None),
    ),
    "an unknown field": (
        Attempt(ROOMY | {"extra_params": {"max_tokens": 500}}),
        r"move those to the API's own fields",
        lambda attempt, found: attempt.with_fields(extra_params=None, max_tokens=500),
    ),
    "a base URL with no /v1": (
        Attempt(ROOMY, "/chat/completions"),
        r"route at (\S+)\. Add /v1 to the end of the client's base URL\.$",
        lambda attempt, found: replace(attempt, path=found[1]),
    ),
    "a public name": (
        Attempt(ROOMY, NATIVE, headers={"Host": "llm.example.test", "Authorization": "Bearer k"}),
        r"with (--api-key)",
        lambda attempt, found: attempt.with_flags(f"{found[1]} k"),
    ),
    "a WebSocket": (
        Attempt(ROOMY, headers={"Upgrade": "websocket", "Connection": "Upgrade"}),
        r"Switch WebSockets off",
        lambda attempt, found: replace(attempt, headers={}),
    ),
    "a large body": (
        Attempt(ROOMY, flags=("--max-body-bytes", 50)),
        r"(--max-body-bytes)",
        lambda attempt, found: attempt.with_flags(f"{found[1]} 1MiB"),
    ),
}


@pytest.fixture(scope="module")
def ollama():
    with gguf.ollama(OLLAMA, CONTEXT) as server:
        gguf.create(server, "either", gguf.weights(), template=EITHER, num_ctx=1024)
        gguf.create(server, "roomy", gguf.weights(), template=gguf.PRINTS_ALL, num_ctx=1024)
        gguf.create(server, "toolless", gguf.weights(), template="{{ .Prompt }}")
        (modelfile,) = blocks("refusals", "dockerfile")
        manuals_template = modelfile.split('"""')[1]
        gguf.create(server, "manual", gguf.weights(), template=manuals_template, num_ctx=1024)
        yield server


@pytest.mark.parametrize("case", CASES)
async def test_a_change_to_the_request_or_the_flags(serve, ollama, case):
    attempt, pattern, follow = CASES[case]
    found = await attempt.advice(serve, ollama, pattern)
    await follow(attempt, found).check_whole(serve, ollama)


async def test_a_modelfile(serve, ollama):
    weights = gguf.weights()
    gguf.create(ollama, "short", weights, template=gguf.PRINTS_ALL, num_ctx=100)
    attempt = TOO_LONG.with_fields(model="short")
    found = await attempt.advice(
        serve, ollama, r"put PARAMETER num_ctx (\d+) in the model's Modelfile"
    )
    gguf.create(ollama, "short", weights, template=gguf.PRINTS_ALL, num_ctx=int(found[1]))
    await attempt.check_whole(serve, ollama)


def test_ollamas_variable_as_a_person_in_ollama_run_is_told_it(start, ollama, tmp_path):
    def ollama_run(server):
        env = os.environ | {"OLLAMA_HOST": start.proxy(server).url, "HOME": str(tmp_path)}
        command = [gguf.HOME / f"ollama-{OLLAMA}/bin/ollama", "run", "cold", LONG]
        return subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    gguf.create(ollama, "cold", gguf.weights(), template=gguf.PRINTS_ALL, temperature=0)
    refused = ollama_run(ollama)
    assert (refused.returncode, "{" in refused.stderr) == (1, False)
    length = re.search(
        r"/set parameter num_ctx (\d+) .* OLLAMA_CONTEXT_LENGTH=\1\.", refused.stderr
    )[1]
    with gguf.ollama(OLLAMA, length) as restarted:
        answered = ollama_run(restarted)
    assert (answered.returncode, len(answered.stdout.split()) > 3) == (0, True)


async def test_a_web_page(serve, ollama, monkeypatch):
    attempt = Attempt(ROOMY, headers={"Origin": "https://app.example.test"})
    found = await attempt.advice(serve, ollama, r"its address in (OLLAMA_ORIGINS)")
    monkeypatch.setenv(found[1], attempt.headers["Origin"])
    with gguf.ollama(OLLAMA, CONTEXT) as restarted:
        await attempt.check_whole(serve, restarted)


async def test_a_closed_route(serve, ollama):
    attempt = Attempt({}, "/api/unheard-of")
    found = await attempt.advice(serve, ollama, r"with (--pass \S+)")
    reply = await with_flags(attempt, found).send(serve, ollama)
    assert (reply.status, reply.code) == (404, None)  # the server's own answer


async def test_llama_cpps_context(serve):
    with gguf.llama_cpp(9222, "--ctx-size", 512) as server:
        attempt = Attempt({"messages": [said("user", f"{words(260)}\n\n{ASK}")]})
        found = await attempt.advice(serve, server, r"with (--ctx-size \d+ --parallel \d+)")
    with gguf.llama_cpp(9222, *found[1].split()) as restarted:
        await attempt.check_whole(serve, restarted)


async def test_llama_cpps_batch_or_a_split(serve):
    def embedding(*flags):
        return gguf.llama_cpp(9222, "--embeddings", "--pooling", "mean", *flags, model=gguf.tiny())

    attempt = Attempt({"input": words(100)}, "/v1/embeddings")
    with embedding("--ubatch-size", 64, "--batch-size", 64) as server:
        pattern = r"Split it into shorter texts\..* with (--ubatch-size \d+ --batch-size \d+)"
        found = await attempt.advice(serve, server, pattern)
        assert (await attempt.with_fields(input=[words(10)] * 10).send(serve, server)).status == 200
    with embedding(*found[1].split()) as restarted:
        assert (await attempt.send(serve, restarted)).status == 200
