"""What vLLM 0.35 leaves out of a prompt, under real templates (`make test-unread`)."""

import pytest

from admission.counting.local import load_pretrained
from admission.testing.simulator import MODEL
from tests.support.real import FAMILIES, real_template, render_server
from tests.support.sweep import ALLOW_ALL, sweep
from tests.support.unread import JINJA, ON_VLLM, check_verdict


def rendered(server, path, body):
    reply = server.post(f"{path}/render", body)
    return len(reply.json["token_ids"]) if reply.status == 200 else None


@pytest.fixture(scope="module")
def trusting():
    with render_server("--trust-request-chat-template") as server:
        yield server


@pytest.mark.parametrize("case", ON_VLLM.values(), ids=ON_VLLM)
def test_what_vllm_drops(start, trusting, case):
    template, path, body, expected = case
    body = body | ({"chat_template": JINJA[template]} if JINJA[template] else {})
    check_verdict(start.proxy(trusting).post(f"/admission/check{path}", body).json, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sweep(start, tmp_path, family):
    tokenizer = load_pretrained(MODEL)
    tokenizer.chat_template = real_template(family).read_text()
    tokenizer.save_pretrained(tmp_path)
    with render_server("--tokenizer", tmp_path) as server:
        # One proxy asks the server, and the other renders by itself where it can.
        proxies = start.proxy(server, "--tokenizer", tmp_path), start.proxy(server, *ALLOW_ALL)
        for path in "/v1/chat/completions", "/v1/responses", "/v1/messages":
            outcomes = sweep(server, *proxies, path, range(30), bill=rendered)
            print(path, outcomes)
            assert outcomes["read"]
