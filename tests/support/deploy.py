"""The files in deploy/, read as their own tools would read them."""

import configparser
import shlex

import yaml

from tests.support.proxy import ROOT

DEPLOY = ROOT / "deploy"
DOCKERFILE = DEPLOY / "container/Dockerfile"
UNIT = DEPLOY / "systemd/admission-proxy.service"
MANIFESTS = sorted(DEPLOY.glob("kubernetes/*.yaml"))


def documents(path):
    return {document["kind"]: document for document in yaml.safe_load_all(path.read_text())}


def pod(path):
    found = documents(path)
    if "InferenceService" in found:
        return found["InferenceService"]["spec"]["predictor"]
    return found["Deployment"]["spec"]["template"]["spec"]


def instructions(name):
    lines = DOCKERFILE.read_text().replace("\\\n", " ").splitlines()
    return [line.removeprefix(name).strip() for line in lines if line.startswith(f"{name} ")]


def image_env():
    return dict(pair.split("=") for line in instructions("ENV") for pair in shlex.split(line))


def service_section():
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(UNIT)
    return unit["Service"]


def unit_env():
    """With the lines that are commented out too, since users will switch them on."""
    lines = (line.lstrip("#") for line in UNIT.with_suffix(".env").read_text().splitlines())
    return dict(line.split("=") for line in lines if line.startswith("ADMIT_"))
