"""The files in deploy/, under the real tools (`make test-deploy`)."""

import subprocess
from pathlib import Path

from tests.support.deploy import (
    DEPLOY,
    DOCKERFILE,
    UNIT,
    service_section,
)
from tests.support.proxy import COMMAND, ROOT

TOOLS = ROOT / ".venv-tools/bin"


def passes(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_hadolint():
    assert passes(TOOLS / "hadolint", DOCKERFILE) == ""


def test_systemd_accepts_the_unit(tmp_path):
    installed = tmp_path / UNIT.name
    installed.write_text(UNIT.read_text().replace(service_section()["ExecStart"], COMMAND[0]))
    # A misspelt directive is only a warning.
    assert UNIT.name not in passes("systemd-analyze", "verify", installed)


def test_the_units_exposure_is_at_most_2():
    assert "Overall exposure" in passes(
        "systemd-analyze", "security", "--offline=true", "--threshold=20", UNIT
    )


def test_the_alerts_fire_when_they_should_and_only_then():
    assert "5 rules found" in passes(
        "promtool", "check", "rules", DEPLOY / "prometheus/alerts.yaml"
    )
    assert "SUCCESS" in passes(
        "promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml")
    )


def test_promtool_accepts_the_metrics(start, vllm):
    proxy = start.proxy(vllm)
    proxy.post("/v1/completions", {"prompt": "Hi"})
    assert passes("promtool", "check", "metrics", stdin=proxy.get("/metrics").body.decode()) == ""
