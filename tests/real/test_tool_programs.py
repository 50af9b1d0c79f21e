"""Ordinary programs that use tools need no flag, under real templates (`make test-agents`)."""

import itertools
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import gguf
from tests.support.canner import LAST_WORDS, Canner
from tests.support.proxy import ROOT
from tests.support.real import real_template, render_server

PROGRAMS = ("with_the_agents_sdk", "with_pydantic_ai", "with_langchain")
TEMPLATE = real_template("qwen3")


@contextmanager
def _ollama():
    """Its model has one of Ollama's own renderers in place of a template."""
    with gguf.ollama(gguf.OLLAMAS[-1], 4096) as server:
        gguf.create(server, "plain")
        wanted = {"model": "coder", "from": "plain", "stream": False}
        renderer = {"renderer": "qwen3-coder", "parser": "qwen3-coder"}
        assert server.post("/api/create", wanted | renderer).status == 200
        yield server


SERVERS = {
    "vllm": lambda: render_server("--chat-template", TEMPLATE),
    "ollama": _ollama,
    "llama.cpp": lambda: gguf.llama_cpp(
        9222, "--ctx-size", 8192, "--chat-template-file", TEMPLATE, model=gguf.tiny()
    ),
}


@pytest.mark.parametrize("name", SERVERS)
def test_each_program_calls_its_tool_and_finishes(start, name):
    with SERVERS[name]() as server:
        canner = start.server(Canner(server, 0, renders=name == "vllm"))
        proxy = start.proxy(canner)
        script = Path(__file__).with_name("tool_programs.py")
        command = [
            ROOT / ".venv-programs/bin/python",
            script,
            "coder" if name == "ollama" else "smol",
        ]
        env = os.environ | {"OPENAI_BASE_URL": f"{proxy.url}/v1", "OPENAI_API_KEY": "unused"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=env, **pipes) as programs:
            for program, api in itertools.product(PROGRAMS, ("chat_completions", "responses")):
                canner.reads_left = 1
                print(program, api, file=programs.stdin, flush=True)
                assert programs.stdout.readline() == f"{LAST_WORDS}\n", (program, api)
                assert canner.reads_left == 0
        assert {line["verdict"] for line in proxy.events("request")} == {"admitted"}
