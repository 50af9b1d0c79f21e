"""The manual, held to the code."""

import json
import re

import pytest

from admission.config.settings import Settings, flag_of
from admission.config.sources import load_settings
from admission.errors import Code, Refusal
from tests.support.proxy import ROOT
from tests.support.requests import COMPLETIONS, SYSTEM_ONE, completion, decision
from tests.support.servers import words

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return next(path for path in PAGES if path.stem == name).read_text(encoding="utf-8")


def rows(name, first_cell):
    return re.findall(rf"(?m)^\| `({first_cell})` \| ?(.*?) ?\|", page(name))


def example(name, language):
    return re.search(rf"(?s)```{language}\n(.*?)```", page(name))[1]


def test_every_setting_is_listed_with_its_default():
    listed = dict(rows("settings", "--[a-z-]+"))
    assert list(listed) == list(map(flag_of, Settings.model_fields))
    for name, field in Settings.model_fields.items():
        if field.default:
            assert listed[flag_of(name)] == f"`{field.default}`"


def test_the_example_config_loads(tmp_path):
    (tmp_path / "proxy.toml").write_text(example("settings", "toml"))
    assert load_settings({}, tmp_path / "proxy.toml").warmup_new_tokens == (256, 1024)


def test_every_code_is_listed_with_its_status():
    listed = {code: int(status[:3]) for code, status in rows("routes", "[a-z_]+")}
    assert listed == {code: Refusal(code, "").status(too_long=422, invalid=400) for code in Code}


async def test_every_metric_is_listed(proxy):
    exposed = re.findall(r"# TYPE (admission_\w+)", (await proxy.get("/metrics")).body.decode())
    assert {name for name, _ in rows("operations", r"admission_\w+")} == set(exposed)


async def test_the_example_verdict_is_a_real_one(proxy):
    verdict = (await proxy.post(f"/admission/check{COMPLETIONS}", completion(words(530)))).json
    assert verdict | {"message": "..."} == json.loads(example("routes", "json"))


async def test_the_readmes_refusal_is_a_real_one(serve, start):
    shown = json.loads(example("README", "json"))
    proxy = await serve(start.shim(start.vllm(40960)))
    size = shown["max_prompt_tokens"] - (await proxy.post(SYSTEM_ONE, decision("a"))).longest + 1
    refusal = (await proxy.post(SYSTEM_ONE, decision(words(size)))).json
    assert refusal["detail"].pop("message").startswith(shown["detail"].pop("message").rstrip("."))
    assert refusal == shown


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, heading in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        headings = re.findall(r"(?m)^#+ (.*)", (path.parent / target).read_text(encoding="utf-8"))
        assert not heading or heading in [one.lower().replace(" ", "-") for one in headings]
