"""Whatever JSON comes, there is no 5xx and nothing is forwarded without a count."""

import pytest
from hypothesis import given, settings

from admission.commands.simulator import MODEL
from admission.dialects.routes import DECISION_ROUTES, VLLM_ROUTES
from tests.support import latest_shim
from tests.support.arbitrary import damaged_requests

ROUTES = [route.name for route in (*VLLM_ROUTES, *DECISION_ROUTES)]


@pytest.fixture(scope="module", params=[(), ("--tokenizer", MODEL)], ids=["tokenize", "local"])
def proxy(request, shared, shared_vllm):
    shim = shared.shim(shared_vllm, latest_shim)
    return shared.proxy(shim, "--cap", 200, "--block-size", 64, *request.param)


@pytest.mark.parametrize("path", ROUTES)
def test_no_5xx_and_no_uncounted_forward(proxy, vllm, path):
    @settings(max_examples=150)
    @given(damaged_requests(path))
    def send(body):
        vllm.seen.clear()
        reply = proxy.post(path, body)
        assert reply.status < 500, reply.body
        if reply.code is None:
            assert reply.longest <= 200
        else:
            assert not vllm.received(path)

    send()
    assert proxy.metric("admission_requests_total", route=path, verdict="admitted") > 0
    assert proxy.metric("admission_uncounted_posts_total") == 0
