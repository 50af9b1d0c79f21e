"""Each deployment file's own arguments and variables, through the settings parser."""

import os
import re
from unittest import mock

import pytest
import yaml

from admission.commands.arguments import parse_arguments, settings_from
from admission.config.settings import Settings, variable_of
from admission.config.spyre import read_hardware
from tests.support.deploy import (
    DEPLOY,
    MANIFESTS,
    documents,
    image_env,
    pod,
    service_section,
    unit_env,
)
from tests.support.requests import CHAT, chat


def parse(arguments, env):
    known = set(map(variable_of, Settings.model_fields))
    assert {name for name in env if name.startswith("ADMIT_")} <= known
    with mock.patch.dict(os.environ, env, clear=True):
        return settings_from(parse_arguments(arguments)[1])


def test_compose_publishes_the_proxy_alone_and_points_it_at_the_shim():
    services = yaml.safe_load((DEPLOY / "container/compose.yaml").read_text())["services"]
    settings = parse([], image_env() | services["proxy"]["environment"])
    assert [name for name, service in services.items() if "ports" in service] == ["proxy"]
    assert (settings.host, services["proxy"]["ports"][0].split(":")[-1]) == (
        "0.0.0.0",
        str(settings.port),
    )
    assert f"--port={settings.upstream.removeprefix('http://shim:')}" in services["shim"]["command"]
    assert str(settings.shim) == services["shim"]["entrypoint"][1]
    assert int(services["proxy"]["stop_grace_period"].rstrip("s")) > settings.drain_timeout


def test_the_unit_gives_the_proxy_time_to_drain():
    service = service_section()
    settings = parse(service["ExecStart"].split()[1:], unit_env())
    assert (service["Type"], service["Restart"]) == ("notify", "on-failure")
    assert service["ExecReload"].endswith("kill -HUP $MAINPID")
    assert service["RestartPreventExitStatus"] == "2"
    assert int(service["TimeoutStopSec"]) > settings.drain_timeout


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)
def test_a_pod_is_reached_only_through_the_proxy_and_outlives_its_drain(path):
    spec = pod(path)
    proxy, model = spec["containers"][0], spec.get("model") or spec["containers"][1]
    settings = parse(proxy["args"], image_env())
    probed = {
        proxy[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "liveness", "readiness")
    }
    assert probed == {proxy["ports"][0]["containerPort"]} == {settings.port}
    assert "ports" not in model
    if "model" in spec:
        assert proxy["name"] == "transformer-container"
        assert f"--max_model_len={settings.max_model_len}" in model["args"]
    else:
        assert {"--host=127.0.0.1", f"--port={settings.upstream.rpartition(':')[2]}"} <= set(
            model["args"]
        )
        assert (
            documents(path)["Service"]["spec"]["ports"][0]["targetPort"]
            == proxy["ports"][0]["name"]
        )
    proxy_waits, model_waits = (
        one["lifecycle"]["preStop"]["sleep"]["seconds"] for one in (proxy, model)
    )
    assert (
        proxy_waits + settings.drain_timeout <= model_waits < spec["terminationGracePeriodSeconds"]
    )


def test_both_spyre_containers_get_the_same_shapes():
    path = DEPLOY / "kubernetes/spyre.yaml"
    shared, (proxy, model) = documents(path)["ConfigMap"], pod(path)["containers"]
    assert proxy["envFrom"] == model["envFrom"] == [{"configMapRef": shared["metadata"]}]
    assert read_hardware(parse(proxy["args"], {}), shared["data"]).shapes == (
        (1024, 256),
        (2048, 1024),
    )


async def test_the_alerts_read_metrics_that_exist(proxy):
    await proxy.post(CHAT, chat())
    named = set(re.findall(r"admission_\w+", (DEPLOY / "prometheus/alerts.yaml").read_text()))
    exposed = set(re.findall(r"(?m)^admission_\w+", (await proxy.get("/metrics")).body.decode()))
    assert len(named) == 3
    assert named <= exposed
