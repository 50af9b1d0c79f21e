import pytest

from admission.backends.shim.health import ShimHealth, locate_vllm
from admission.config.sources import load_settings
from admission.core.errors import Refusal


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
