"""The manual, held to the code. A `console` block is run, and an `sh` block's flags are parsed."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from admission.commands.arguments import parse_arguments, settings_from
from admission.config.settings import Settings, flag_of
from admission.config.sources import load_settings
from admission.config.spyre import read_hardware
from admission.core.errors import Code, Refusal
from admission.ledger.format import RequestLine, ResultLine, RunLine
from tests.support.proxy import COMMAND, ROOT, clean_env
from tests.support.requests import CHAT, SYSTEM_ONE, chat, decision
from tests.support.servers import words

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def test_each_command_line_is_a_valid_one():
    lines = "".join(one for path in PAGES for one in blocks(path.stem, "sh")).replace("\\\n", " ")
    commands = re.findall(r"(?m)^admission-proxy (.*?) ?&?$", lines)
    assert len(commands) > 12
    for command in commands:
        read_hardware(settings_from(parse_arguments(shlex.split(command))[1]), {})


@pytest.mark.parametrize("name", pages_with("console"))
def test_each_console_session_gives_the_output_shown(start, vllm, tmp_path, name):
    proxy = start.proxy(start.shim(vllm), "--ledger", tmp_path / "run.jsonl")
    session = "".join(blocks(name, "console"))
    session = session.replace("http://127.0.0.1:8000", vllm.url)
    session = session.replace("http://127.0.0.1:18092", proxy.url)
    env = clean_env()
    env["PATH"] = f"{Path(COMMAND[0]).parent}:{env['PATH']}"
    # A command goes on in the lines that are indented.
    for command, shown in re.findall(r"(?m)^\$ (.*\n(?:    .*\n)*)((?:[^$].*\n)*)", session):
        done = subprocess.run(
            ["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        pattern = ".*".join(re.escape(piece.strip()) for piece in shown.split("..."))
        assert re.fullmatch(pattern, done.stdout.strip(), re.S), done.stdout + done.stderr


def test_every_code_is_listed_with_its_status():
    listed = {code: int(status) for code, status in rows("refusals", "[a-z_]+")}
    assert listed == {code: Refusal(code, "").status(too_long=422, invalid=400) for code in Code}


async def test_every_metric_is_listed(proxy):
    await proxy.post(CHAT, chat())
    exposed = re.findall(r"# TYPE (admission_\w+)", (await proxy.get("/metrics")).body.decode())
    assert {name for name, _ in rows("operations", r"admission_\w+")} == set(exposed)


def test_every_key_of_the_ledger_is_described():
    keys = {key for kind in (RunLine, RequestLine, ResultLine) for key in kind.__annotations__}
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
