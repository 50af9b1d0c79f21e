"""`--agent`, the flags that it stands for, and `run --agent`."""

import json
import subprocess
import sys

import pytest

from admission.testing.simulator import MODEL
from tests.gate.test_unread import knows_three_roles
from tests.standins.base import Rejected
from tests.standins.ollama import Ollama, prints_everything
from tests.support import agents
from tests.support.inprocess import soon
from tests.support.proxy import Proxy, clean_env, run
from tests.support.requests import CHAT, CHAT_OVERHEAD, chat
from tests.support.servers import words
from tests.support.unread import said, talk

TOLD = talk(said("developer", "Be brief."), said("user", "Well?"))


async def test_it_stands_for_other_settings_and_one_that_is_given_wins(serve, vllm):
    proxy = await serve(vllm, "--agent", env={"ADMIT_EXCESS_MAX_TOKENS": "refuse"})
    found = await proxy.limits()
    assert found["limits"]["cap"] == {"value": "auto", "source": "--agent"}
    assert (found["counting"]["local"]["tokenizer"], found["counting"]["local"]["in_use"]) == (
        MODEL,
        True,
    )
    assert (await proxy.post(CHAT, chat(max_tokens=9000))).outcome == (400, "max_tokens_too_large")
    reply = await proxy.post(CHAT, talk(said("user", "See?", images=["AAAA"])))
    assert (reply.code, reply.headers["X-Admission-Unread"]) == ("truncation_refused", "images")


async def test_with_no_tokenizer_to_be_found_it_says_so_once_and_the_server_counts(serve, vllm):
    vllm.answer("/v1/models", {"data": [{"id": "smol", "root": "/absent", "max_model_len": 8192}]})
    proxy = await serve(vllm, "--tokenizer", "auto")
    assert (await proxy.post(CHAT, chat())).total == 31
    assert proxy.log_text().count("--tokenizer auto found none") == 1


@pytest.mark.parametrize(
    ("flags", "least"),
    [(("--min-output-tokens", 100, "--excess-max-tokens", "clamp"), 100), (("--agent",), 512)],
)
async def test_a_prompt_that_leaves_too_little_for_the_answer_is_too_long(
    serve, vllm, flags, least
):
    proxy, fits = await serve(vllm, *flags), 8192 - CHAT_OVERHEAD - least
    for limit in {}, {"max_tokens": 32000}:
        assert (await proxy.verdict(CHAT, chat(words(fits), **limit)))["max_tokens"] == least
        refused = await proxy.verdict(CHAT, chat(words(fits + 1), **limit))
        assert (refused["code"], refused["over"]) == ("context_length_exceeded", 1)
    assert (await proxy.verdict(CHAT, chat(words(fits + 1), max_tokens=9)))["admit"]


async def test_an_answer_that_stops_at_the_proxys_limit_is_noted_whatever_it_is_called(
    serve, start, tmp_path
):
    proxy = await serve(start.server(Ollama(64)), "--ledger", ledger := tmp_path / "run.jsonl")
    for limit in {"max_output_tokens": 5}, {}:
        reply = await proxy.post("/v1/responses", {"model": "smol", "input": "Hi", **limit})
    (warning,) = await soon(lambda: proxy.events("output_cut"))
    assert warning["max_tokens"] == 64 - reply.total
    await proxy.written()
    results = [
        one for one in map(json.loads, ledger.read_text().splitlines()) if one["type"] == "result"
    ]
    assert [result.get("stopped_by") == "proxy" for result in results] == [False, True]


async def test_developer_becomes_system_only_where_that_gets_it_read(serve, start, vllm):
    ollama = start.server(Ollama(8192, knows_three_roles))
    assert (await (await serve(ollama)).post(CHAT, TOLD)).code == "truncation_refused"
    proxy = await serve(ollama, "--developer-as-system")
    reply = await proxy.post(CHAT, TOLD)
    assert (reply.status, reply.headers["X-Admission-Rewrote"]) == (200, "developer-as-system")
    assert [one["role"] for one in ollama.received(CHAT)[-1].json["messages"]] == ["system", "user"]
    codex = await proxy.verdict("/v1/responses", agents.codex(history=False) | {"tools": []})
    assert (codex["admit"], codex["unread"]) == (True, [])

    reads = await (await serve(vllm, "--developer-as-system")).post(CHAT, TOLD)
    assert ("X-Admission-Rewrote" in reads.headers, vllm.received(CHAT)[-1].json) == (False, TOLD)
    deaf = start.server(Ollama(8192, lambda messages, tools: messages[-1]["content"]))
    refused = await (await serve(deaf, "--developer-as-system")).post(CHAT, TOLD)
    assert refused.message.endswith("--allow-unread developer.")


@pytest.fixture
def agent_env(tmp_path):
    for name in "codex", "claude", "opencode", "aider":
        (tmp_path / name).write_text('#!/bin/sh\necho "$@"; env; exit 5')
        (tmp_path / name).chmod(0o755)
    return {"PATH": f"{tmp_path}:/usr/bin:/bin"}


@pytest.mark.parametrize(
    ("agent", "told"),
    [
        ("codex", "-c model_context_window=32768 -c model_auto_compact_token_limit=22937 "),
        ("codex", "-c web_search=disabled go"),
        ("claude", "CLAUDE_CODE_MAX_CONTEXT_TOKENS=32768"),
        ("opencode", '{"smol:latest": {"limit": {"context": 32768, "output": 4096}}}'),
        ("aider", "--model=openai/smol:latest --model-metadata-file="),
        ("aider", "OLLAMA_API_BASE=http://127.0.0.1:"),
    ],
)
def test_each_agent_is_told_its_window_and_its_exit_status_is_the_runs(
    start, agent_env, agent, told
):
    done = run(
        "run", "--agent", *start.server(Ollama(32768)).flags, "--", agent, "go", env=agent_env
    )
    assert (done.returncode, told in done.stdout) == (5, True), done.stdout + done.stderr
    assert f"{agent} exited 5. Warning: no prompt came through the proxy" in done.stderr


def test_a_window_that_is_too_small_is_named_with_its_cure(start, agent_env):
    flags, cure = start.server(Ollama(4096)).flags, "OLLAMA_CONTEXT_LENGTH=15360"
    done = run("run", "--agent", *flags, "--", "opencode", env=agent_env)
    assert (done.returncode, done.stdout, cure in done.stderr) == (2, "", True)
    assert "codex" not in run("doctor", *flags).stdout
    said = run("doctor", "--agent", *flags).stdout
    assert "smol:latest takes 4096 tokens, too few for codex (12000), claude (32000)" in said
    assert (cure in said, "--cap auto" in said) == (True, False)


def drops_calls(messages, tools):
    return prints_everything([message | {"tool_calls": None} for message in messages], tools)


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode"])
def test_text_that_the_agent_must_send_and_the_model_would_not_see_stops_the_run(
    start, agent_env, agent
):
    flags = start.server(Ollama(32768, drops_calls)).flags
    done = run("run", "--agent", *flags, "--", agent, env=agent_env)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith("--allow-unread tool_calls\n")
    allowed = "--allow-unread", "tool_calls"
    assert run("run", "--agent", *flags, *allowed, "--", agent, env=agent_env).returncode == 5


@pytest.mark.parametrize(
    ("agent", "place", "setting"),
    [
        ("codex", "tools", "-c features.multi_agent=false "),
        ("codex", "images", "-c features.view_image=false "),
        ("claude", "images", "--disallowedTools Read(//**/*.png) "),
    ],
)
def test_what_the_model_would_not_see_is_switched_off_unless_it_is_allowed(
    start, agent_env, agent, place, setting
):
    def arguments(*flags):
        done = run("run", "--agent", *server.flags, *flags, "--", agent, env=agent_env)
        return done.stdout.splitlines()[0]

    server = start.server(Ollama(32768))
    assert setting in arguments()
    assert setting not in arguments("--allow-unread", place)


def merges_turns(messages, tools):
    """As Ollama does, it keeps only the content of a turn that has the role of the one before."""
    merged = [
        message | {"tool_calls": None} if message["role"] == before["role"] else message
        for before, message in zip([{"role": None}, *messages], messages, strict=False)
    ]
    return prints_everything(merged, tools)


@pytest.mark.parametrize(
    ("template", "keeps_no_turn"), [(merges_turns, True), (prints_everything, False)]
)
def test_opencode_keeps_no_turn_after_a_summary_where_its_calls_would_be_lost(
    start, agent_env, template, keeps_no_turn
):
    flags = start.server(Ollama(32768, template)).flags
    done = run("run", "--agent", *flags, "--", "opencode", env=agent_env)
    assert (done.returncode, '"tail_turns": 0' in done.stdout) == (5, keeps_no_turn)


def rejects_tools(messages, tools):
    if tools:
        raise Rejected("smol does not support tools")
    return prints_everything(messages, tools)


def test_a_model_that_takes_no_tools_is_named_before_the_agent_starts(start, agent_env):
    flags, why = (
        start.server(Ollama(32768, rejects_tools)).flags,
        "does not support tools. Choose a model",
    )
    done = run("run", "--agent", *flags, "--", "codex", env=agent_env)
    assert (done.returncode, done.stdout, why in done.stderr) == (2, "", True)
    assert run("run", "--agent", *flags, "--", "aider", env=agent_env).returncode == 5
    assert why in run("doctor", *flags).stdout


AS_ON_WINDOWS = """
import asyncio, signal, sys
sys.modules.update(dict.fromkeys(["uvloop", "fcntl", "termios", "resource"]))
del signal.SIGHUP, signal.SIGPIPE, signal.SIGQUIT, signal.pthread_sigmask
asyncio.SelectorEventLoop.add_signal_handler = asyncio.AbstractEventLoop.add_signal_handler
from admission.cli import main
sys.exit(main())
"""


def test_it_serves_and_runs_without_what_windows_lacks(vllm, tmp_path):
    command = [sys.executable, "-c", AS_ON_WINDOWS]
    with Proxy(*vllm.flags, "--ledger", tmp_path / "run.jsonl", command=command) as proxy:
        assert proxy.wait_ready().post(CHAT, chat(stream=True)).status == 200
        proxy.process.terminate()
        assert proxy.process.wait() == 0
    ran = [
        *command,
        "run",
        *vllm.flags,
        "--",
        "curl",
        "-s",
        "{url}/v1/completions",
        "-d",
        '{"prompt": "a", "max_tokens": 1}',
    ]
    assert subprocess.run(ran, env=clean_env(), capture_output=True).returncode == 0
