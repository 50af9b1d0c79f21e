"""Real coding agents, each started by `run --agent`, outgrow their context (`make test-agents`)."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import gguf
from tests.support.canner import LAST_WORDS, Canner
from tests.support.proxy import COMMAND, ROOT, free_port
from tests.support.real import render_server
from tests.support.requests import DATA
from tests.support.unread import GO

CONTEXT, READS = 49152, 15
TASK = "Read notes.txt."
_QUIET = ("check_for_update_on_startup=false", "analytics.enabled=false", "features.plugins=false")
COMMANDS = {
    "codex": [
        *("codex", *(word for one in _QUIET for word in ("-c", one))),
        *("exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK),
    ],
    "claude": ["claude", "-p", TASK, "--allowedTools", "Bash"],
    "opencode": ["opencode", "run", TASK],
}
AIDER = ["aider", "--no-git", "--no-check-update", "--analytics-disable", "--no-show-release-notes"]
AIDER += ["--yes-always", "--no-pretty", "--message", TASK]
_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")


@contextmanager
def _ollama():
    with gguf.ollama(gguf.OLLAMAS[-1], CONTEXT) as server:
        gguf.create(server, "agent", template=GO["agent with calls"])  # it drops `developer`
        yield server


TEMPLATE = DATA / "probe-template.jinja"
SERVERS = {
    "vllm": lambda: render_server("--max-model-len", CONTEXT, "--chat-template", TEMPLATE),
    "ollama": _ollama,
    "llama.cpp": lambda: gguf.llama_cpp(
        9222,
        "--ctx-size",
        CONTEXT,
        "--parallel",
        1,
        "--chat-template-file",
        TEMPLATE,
        model=gguf.tiny(),
    ),
}


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    with SERVERS[request.param]() as server:
        server.name = request.param
        server.model = "agent" if request.param == "ollama" else "smol"
        yield server


def run_agent(canner, server, command, folder, *further_flags):
    """Run an agent in folder/work, and give what it did, and the report."""
    (folder / "home").mkdir()
    # Whatever is not for loopback goes to a port on which nothing listens.
    nowhere = f"http://127.0.0.1:{free_port()}"
    programs = ROOT / ".venv-agents/node_modules/.bin", ROOT / ".venv-aider/bin"
    env = {
        "PATH": ":".join([*map(str, programs), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "HOME": str(folder / "home"),
        "HF_HUB_OFFLINE": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **{f"OPENCODE_DISABLE_{name}": "1" for name in _OFF},
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "npm_config_registry"), nowhere),
    }
    flags = ["--agent", "--upstream", canner.url, "--model", server.model, *further_flags]
    done = subprocess.run(
        [*COMMAND, "run", *flags, "--json", folder / "run.json", "--", *command],
        cwd=folder / "work",
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    print(done.stdout[-1500:], done.stderr[-1500:])
    assert done.returncode == 0
    return done, json.loads((folder / "run.json").read_text())


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.mark.parametrize("agent", COMMANDS)
def test_it_finishes_a_task_that_outgrows_the_context(start, server, agent, work):
    canner = start.server(Canner(server, READS, renders=server.name == "vllm"))
    (work / "notes.txt").write_text("".join(f"Line {n}: {n**7}\n" for n in range(160)))
    done, report = run_agent(canner, server, COMMANDS[agent], work.parent)
    assert (LAST_WORDS in done.stdout, canner.reads_left) == (True, 0)
    assert (canner.summaries > 0, max(canner.sizes) < CONTEXT) == (True, True)
    assert report["mismatched"] == 0
    assert report["unread"].keys() <= {"tools", "reasoning"}
    (ledger,) = report["ledgers"]
    lines = map(json.loads, Path(ledger).read_text().splitlines())
    admitted = [
        line for line in lines if line["type"] == "request" and line["verdict"] == "admitted"
    ]
    assert {line["exact"] for line in admitted} == {True}


def test_aider_is_told_the_context_length(start, server, work):
    canner = start.server(Canner(server, 0, renders=server.name == "vllm"))
    (work / "notes.txt").write_text("".join(f"Line {n}: {n**7}\n" for n in range(300)))
    done, report = run_agent(canner, server, [*AIDER, "notes.txt"], work.parent, "--cap=5000")
    assert " of 5,000" in done.stdout + done.stderr
    assert (report["refused"], canner.sizes) == (1, [])


def test_aider_goes_through_the_proxy_whatever_its_env_file_says(start, server, work):
    canner = start.server(Canner(server, 0, renders=server.name == "vllm"))
    (work / ".env").write_text(f"OLLAMA_API_BASE={canner.url}\nOPENAI_API_BASE={canner.url}/v1\n")
    # Ollama's own route is not canned, and its replies pass whole.
    own_model = ["--model", "ollama_chat/agent", "--no-stream"] if server.name == "ollama" else []
    _, report = run_agent(canner, server, [*AIDER, *own_model], work.parent)
    assert report["whole"] == 1
