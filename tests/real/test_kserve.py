"""The proxy in front of the kserve package's own routes (`make test-kserve`)."""

import json
import subprocess
from pathlib import Path

import pytest

from admission.testing.simulator import MODEL
from tests.contract.recordings import check_real
from tests.support.deploy import DEPLOY, documents
from tests.support.proxy import ROOT, run
from tests.support.real import serving
from tests.support.requests import chat, completion
from tests.support.servers import words

CHAT, COMPLETIONS = "/openai/v1/chat/completions", "/openai/v1/completions"
NEEDED = ("--tokenizer", MODEL, "--max-model-len", 200)


@pytest.fixture(scope="module")
def kserve():
    command = [
        ROOT / ".venv-kserve/bin/python",
        Path(__file__).with_name("kserve_server.py"),
        MODEL,
    ]
    with serving(command, "/v2/health/ready") as server:
        yield server


@pytest.fixture(scope="module")
def proxy(shared, kserve):
    return shared.proxy(kserve, *NEEDED, "--default-max-tokens", 500)


def test_it_does_what_its_stand_in_was_recorded_to(kserve):
    check_real("kserve", kserve, (CHAT, COMPLETIONS), only="short")


def limit_that_arrived(reply):
    return int(reply.json["choices"][0]["message"]["content"])


def test_it_says_which_flags_kserve_needs(start, kserve):
    assert start.proxy(kserve, ready=False).wait_not_ready("pass --tokenizer")
    assert start.proxy(kserve, *NEEDED[:2], ready=False).wait_not_ready("pass --max-model-len")


@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, chat("東京 🌍")), (COMPLETIONS, completion("café"))]
)
def test_the_count_is_what_kserve_bills_but_is_marked_inexact(proxy, path, body):
    reply = proxy.post(path, body)
    assert (reply.total, reply.headers["X-Admission-Exact"]) == (
        reply.json["usage"]["prompt_tokens"],
        "false",
    )


def test_a_long_prompt_is_refused(proxy):
    assert proxy.post(CHAT, chat(words(170))).outcome == (422, "context_length_exceeded")


def test_the_output_limit_reaches_the_model(kserve, proxy):
    assert limit_that_arrived(kserve.post(CHAT, chat(max_completion_tokens=40))) == 16
    assert limit_that_arrived(proxy.post(CHAT, chat(max_completion_tokens=40))) == 40
    assert limit_that_arrived(proxy.post(CHAT, chat())) == 200 - 31 - 8


@pytest.mark.parametrize(
    "path", ["/v1/models/smol:predict", "/v2/models/smol/infer", "/openai/v1/rerank"]
)
def test_its_other_inference_routes_exist_and_are_refused(kserve, proxy, path):
    assert kserve.post(path, {}).status != 404
    assert proxy.post(path, {}).outcome == (403, "route_not_guarded")


def test_messages_cannot_be_counted_and_reads_are_forwarded(proxy):
    assert proxy.post("/v1/messages", chat(max_tokens=1)).code == "uncountable"
    assert proxy.get("/openai/v1/models").json["data"][0]["id"] == "smol"


def test_the_inference_service_uses_only_fields_that_kserve_has():
    service = documents(DEPLOY / "kubernetes/kserve.yaml")["InferenceService"]
    lines = "\n".join(map(json.dumps, [service, {"spec": {"predictor": {"modell": {}}}}]))
    command = [ROOT / ".venv-kserve/bin/python", Path(__file__).with_name("kserve_schema.py")]
    found = subprocess.check_output(command, input=lines, text=True).splitlines()[-2:]
    assert list(map(json.loads, found)) == [[], [".spec.predictor.modell"]]


def test_doctor(kserve):
    done = run("doctor", "--upstream", kserve.url, *NEEDED)
    assert (done.returncode, f"{CHAT} reported 31" in done.stdout) == (0, True)


def test_readiness_follows_the_model_and_not_only_the_server(kserve, proxy):
    """Last, since the model stays unloaded."""
    proxy.post(COMPLETIONS, completion("unload"))
    assert proxy.wait_not_ready("'smol' is not ready")
    assert kserve.get("/v2/health/ready").status == 200
