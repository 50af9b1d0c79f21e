"""The manual, tested against the code. Its commands are run, in front of stand-ins."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from admission.config.settings import Settings, flag_of
from admission.config.sources import load_settings
from admission.core.errors import Code, Refusal
from admission.proof.ledger.format import CommandLine, EndLine, RequestLine, ResultLine, RunLine
from admission.testing.simulator import MODEL
from tests.standins import MAKERS
from tests.support.proxy import COMMAND, ROOT, clean_env, run
from tests.support.requests import CHAT, SYSTEM_ONE, chat, decision
from tests.support.servers import words

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return next(path for path in PAGES if path.stem == name).read_text(encoding="utf-8")


def rows(name, first_cell):
    return re.findall(rf"(?m)^\| `({first_cell})` \| ?(.*?) ?\|", page(name))


def blocks(name, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page(name))


def pages_with(language):
    return [path.stem for path in PAGES if blocks(path.stem, language)]


def test_every_setting_is_listed_with_its_default():
    listed = dict(rows("settings", "--[a-z-]+"))
    fields = {name: field for name, field in Settings.model_fields.items() if field.description}
    assert list(listed) == list(map(flag_of, fields))
    for name, field in fields.items():
        if field.default:
            assert listed[flag_of(name)] == f"`{field.default}`"


@pytest.mark.parametrize("name", pages_with("toml"))
def test_each_example_config_loads(tmp_path, name):
    for example in blocks(name, "toml"):
        (tmp_path / "proxy.toml").write_text(example)
        assert load_settings({}, tmp_path / "proxy.toml") != load_settings({})


_LINES = "".join(one for path in PAGES for one in blocks(path.stem, "sh")).replace("\\\n", " ")
COMMANDS = re.findall(r"(?m)^admission-proxy (.*)$", _LINES)
_BY_PORT = {"8000": "vllm-tokenizer", "11434": "ollama", "8080": "llama.cpp-9222"}
_BY_PORT |= {"30000": "sglang", "8741": "shim"}


@pytest.mark.parametrize("command", [one for one in COMMANDS if not one.startswith("run ")])
async def test_each_command_that_serves_becomes_ready(serve, start, command):
    address, port = re.search(r"http://127.0.0.1:(\d+)", command).group(0, 1)
    server = start.server(MAKERS["kserve" if "/mnt/models" in command else _BY_PORT[port]](32768))
    flags = shlex.split(command.replace(address, server.url).replace("/mnt/models", MODEL))
    proxy = await serve(None, *flags, *(server.needs if "--shim" in flags else ()))
    assert (await proxy.limits())["ready"]


@pytest.mark.parametrize("command", [one for one in COMMANDS if "--agent" in one])
def test_the_command_for_an_agent_starts_it(start, tmp_path, command):
    """tests/real runs the real agents, and the commands for a benchmark."""
    (tmp_path / "codex").symlink_to("/bin/true")
    ollama = start.server(MAKERS["ollama"](32768))
    flags = shlex.split(command.replace("http://127.0.0.1:11434", ollama.url))
    assert run(*flags, env={"PATH": str(tmp_path)}).returncode == 0


def test_the_glossary_has_each_term_that_a_page_explains():
    glossary = page("glossary").lower()
    users_pages = [path for path in PAGES if path.stem not in ("architecture", "tests")]
    for path in users_pages:
        for term in re.findall(r"(?<![*\w])\*([a-z][a-z ]+)\*(?!\*)", page(path.stem)):
            assert f"| {term.removesuffix('s')}" in glossary, f"{path.name} explains {term}"


@pytest.mark.parametrize("name", ["README", "tests", "performance", "guarantees"])
def test_each_make_target_that_is_named_exists(name):
    named = set(re.findall(r"(?m)(?:`|^)make ([a-z-]+)", page(name)))
    assert named <= set(re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text()))


def test_no_cell_of_a_table_is_a_sentence():
    text = "".join(path.read_text(encoding="utf-8") for path in PAGES)
    assert not re.findall(r"\| (?:This is|It is|These are) .*", text)


@pytest.mark.parametrize("name", pages_with("console"))
def test_each_console_session_gives_the_output_shown(start, vllm, tmp_path, name):
    shim = start.shim(vllm)
    proxy = start.proxy(shim, "--ledger", tmp_path / "run.jsonl")
    session = "".join(blocks(name, "console"))
    session = re.sub(r"--upstream \S+:8741 --shim \S+", shlex.join(map(str, shim.flags)), session)
    session = session.replace("http://127.0.0.1:8000", vllm.url)
    session = session.replace("http://127.0.0.1:18092", proxy.url)
    env = clean_env()
    env["PATH"] = f"{Path(COMMAND[0]).parent}:{env['PATH']}"
    # A command goes on in the lines that are indented.
    for command, shown in re.findall(r"(?m)^\$ (.*\n(?:    .*\n)*)((?:[^$].*\n)*)", session):
        done = subprocess.run(
            ["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        pieces = (" ".join(piece.split()) for piece in shown.split("..."))
        pattern = ".*".join(map(re.escape, pieces))
        assert re.fullmatch(pattern, " ".join(done.stdout.split())), done.stdout + done.stderr


def test_every_code_is_listed_with_its_status():
    listed = {code: int(status) for code, status in rows("refusals", "[a-z_]+") if status.isdigit()}
    assert listed == {code: Refusal(code, "").status(too_long=422, invalid=400) for code in Code}


async def test_every_metric_is_listed(proxy):
    await proxy.post(CHAT, chat())
    exposed = re.findall(r"# TYPE (admission_\w+)", (await proxy.get("/metrics")).body.decode())
    assert {name for name, _ in rows("operations", r"admission_\w+")} == set(exposed)


def test_every_key_of_the_ledger_is_described():
    keys = {
        key
        for kind in (RunLine, RequestLine, ResultLine, EndLine, CommandLine)
        for key in kind.__annotations__
    }
    assert keys <= set(re.findall(r"`(\w+)`", page("ledger")))


async def test_the_shims_refusal_is_a_real_one(serve, start):
    shown = json.loads(blocks("shim", "json")[0])
    proxy = await serve(start.shim(start.vllm(40960)))
    size = shown["max_prompt_tokens"] - (await proxy.post(SYSTEM_ONE, decision("a"))).longest + 1
    refusal = (await proxy.post(SYSTEM_ONE, decision(words(size)))).json
    assert refusal["detail"].pop("message").startswith(shown["detail"].pop("message").rstrip("."))
    assert refusal == shown


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, heading in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        headings = re.findall(r"(?m)^#+ (.*)", (path.parent / target).read_text(encoding="utf-8"))
        assert not heading or heading in [
            re.sub(r"[^\w-]", "", one.lower().replace(" ", "-")) for one in headings
        ]
