"""Whatever JSON comes, there is no 5xx, and the server runs nothing over the cap."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.testing.simulator import MODEL
from tests.support import latest_shim
from tests.support.arbitrary import ROUTES, damaged_requests
from tests.support.sweep import bill_of

CAP = 200


@pytest.fixture(params=[(), ("--tokenizer", MODEL)], ids=["tokenize", "local"])
async def proxy(request, serve, start, shared_vllm):
    shim = start.shim(shared_vllm, latest_shim)
    return await serve(shim, "--cap", CAP, "--block-size", 64, *request.param)


@cache
def examples(path):
    drawn = []
    settings(max_examples=10)(
        given(st.lists(damaged_requests(path), min_size=8))(lambda bodies: drawn.extend(bodies))
    )()
    return drawn


@pytest.mark.parametrize("path", ROUTES)
async def test_no_5xx_and_the_server_runs_nothing_over_the_cap(proxy, vllm, path):
    answered = 0
    for body in examples(path):
        vllm.seen.clear()
        vllm.ran.clear()
        reply = await proxy.post(path, body)
        assert reply.status < 500, (body, reply.body)
        assert reply.code is None or body not in [seen.body for seen in vllm.received(path)]
        # The sizes are the server's own: those of the prompts that it ran, and its bill.
        assert max(vllm.ran, default=0) <= CAP, body
        if reply.status == 200 and "X-Admission-Exact" not in reply.headers:
            assert bill_of(reply) in (reply.total, 0), body
            answered += 1
    assert answered > 0
    assert await proxy.metric("admission_uncounted_posts_total") == 0
