"""The image's steps, run in an empty folder, since no container engine is assumed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.deploy import image_env, instructions
from tests.support.proxy import PATIENCE, ROOT, free_port
from tests.support.requests import SYSTEM_ONE, decision


@pytest.fixture(scope="module")
def in_image(tmp_path_factory):
    """Builds, and gives a function that moves the image's paths into the folder."""
    folder = tmp_path_factory.mktemp("image")
    source = folder / "src"
    source.mkdir()
    sent = (ROOT / ".dockerignore").read_text().split()
    for *names, target in (line.split() for line in instructions("COPY") if "--from" not in line):
        for name in names:
            assert f"!{name}" in sent
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, source / target
            )

    def moved(text):
        return text.replace("/opt/venv", str(folder / "venv"))

    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for step in instructions("RUN"):
        subprocess.run(
            moved(step), shell=True, cwd=source, env=os.environ | {"PATH": path}, check=True
        )
    shutil.rmtree(source)
    return moved


def test_the_entry_point_serves_passes_its_health_check_and_stops(in_image, start, vllm):
    entry_point = json.loads(in_image(instructions("ENTRYPOINT")[0]))
    health_check = json.loads(in_image(instructions("HEALTHCHECK")[0].partition("CMD")[2]))
    # Tests listen on loopback, whatever the image says.
    env = image_env() | {"ADMIT_HOST": "127.0.0.1", "ADMIT_PORT": str(free_port())}
    assert subprocess.run(health_check, env=env, capture_output=True).returncode == 1

    alone = [
        "env",
        "-i",
        "-C",
        "/",
        *(f"{name}={value}" for name, value in env.items()),
        *entry_point,
    ]
    proxy = start.proxy(start.shim(vllm), "--port", env["ADMIT_PORT"], command=alone)
    assert subprocess.run(health_check, env=env).returncode == 0
    assert proxy.post(SYSTEM_ONE, decision()).status == 200
    proxy.process.terminate()
    assert proxy.process.wait(PATIENCE) == 0


def test_the_installed_package_runs_the_demo_with_no_torch_and_no_checkout(in_image):
    venv = Path(in_image("/opt/venv"))
    assert not list(venv.glob("lib/*/site-packages/torch"))
    done = subprocess.run(
        [venv / "bin/admission-proxy", "demo"], cwd="/", capture_output=True, text=True
    )
    assert (done.returncode, "refused, not trimmed" in done.stdout) == (0, True)
