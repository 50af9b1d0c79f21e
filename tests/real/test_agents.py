"""Real coding agents, each started by `run --agent`, outgrow their context (`make test-agents`)."""

import json
import os
import subprocess
from contextlib import contextmanager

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
        yield server


@pytest.mark.parametrize("agent", COMMANDS)
def test_it_finishes_a_task_that_outgrows_the_context(start, server, agent, tmp_path):
    canner = start.server(Canner(server, READS, renders=server.name == "vllm"))
    for folder in "home", "work":
        (tmp_path / folder).mkdir()
    (tmp_path / "work/notes.txt").write_text("".join(f"Line {n}: {n**7}\n" for n in range(160)))
    # Whatever is not for loopback goes to a port on which nothing listens.
    nowhere = f"http://127.0.0.1:{free_port()}"
    env = {
        "PATH": f"{ROOT / '.venv-agents/node_modules/.bin'}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HOME": str(tmp_path / "home"),
        "HF_HUB_OFFLINE": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **{f"OPENCODE_DISABLE_{name}": "1" for name in _OFF},
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "npm_config_registry"), nowhere),
    }
    model = "agent" if server.name == "ollama" else "smol"
    flags = ["--agent", "--upstream", canner.url, "--model", model, "--json", tmp_path / "run.json"]
    done = subprocess.run(
        [*COMMAND, "run", *flags, "--", *COMMANDS[agent]],
        cwd=tmp_path / "work",
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    said = done.stdout[-1500:] + done.stderr[-1500:]
    print(agent, server.name, canner.sizes, canner.summaries, done.stderr.splitlines()[-1])
    assert (done.returncode, LAST_WORDS in done.stdout, canner.reads_left) == (0, True, 0), said
    found = json.loads((tmp_path / "run.json").read_text())
    assert (canner.summaries > 0, max(canner.sizes) < CONTEXT, found["mismatched"]) == (
        True,
        True,
        0,
    )
    assert found["unread"].keys() <= {"tools", "reasoning"}
