import pytest

from admission.backends.shim.health import ShimHealth, locate_vllm
from admission.config.sources import load_settings
from admission.core.errors import Refusal
from tests.support.requests import CHAT, SYSTEM_ONE, chat, decision
from tests.support.servers import words


def locate(upstream, vllm=None, **health):
    settings = load_settings({"upstream": upstream, "vllm": vllm})
    return locate_vllm(settings, ShimHealth.read({"model": "m", "max_state_tokens": 1, **health}))


def test_vllm_is_the_shims_backend():
    assert locate("localhost:1", backend="vllm http://127.0.0.1:8000") == "http://127.0.0.1:8000"
    assert locate("shim:1", backend="vllm http://vllm:8000") == "http://vllm:8000"
    assert locate("shim:1", two_way={"backend": "vllm http://pool:8001"}) == "http://pool:8001"


@pytest.mark.parametrize(
    "backend",
    ["vllm http://127.0.0.1:8000", "vllm http://localhost:8000", "vllm http://[::1]:8000", None],
)
def test_a_remote_shims_loopback_backend_needs_the_flag(backend):
    with pytest.raises(Refusal, match="pass --vllm"):
        locate("shim:1", backend=backend)
    assert locate("shim:1", "gpu:8000", backend=backend) == "http://gpu:8000"


def test_the_vendors_fork_has_vllm_on_the_shims_own_port():
    assert locate("gpu:8000", backend="vllm inprocess://engine") == "http://gpu:8000"


async def test_one_port_serves_decisions_and_chats_with_no_flag_for_vllm(serve, start):
    fork = start.vllm()
    shim = start.shim(fork)
    health = shim.get("/health").json | {"backend": "vllm inprocess://engine"}
    fork.answer("/health", health)
    fork.answer(SYSTEM_ONE, shim.post(SYSTEM_ONE, decision()).json | {"usage": {}})
    proxy = await serve(fork, *shim.flags[2:])
    assert "_admission" in (await proxy.post(SYSTEM_ONE, decision())).json
    assert (await proxy.post(SYSTEM_ONE, decision(words(301)))).json["cap"] == 300
    assert (await proxy.post(CHAT, chat())).status == 200
