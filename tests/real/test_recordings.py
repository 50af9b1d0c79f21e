"""Real servers, tested against the recordings that their stand-ins follow."""

import pytest

from tests.contract.recordings import check_real
from tests.standins.vllm import Vllm
from tests.support import gguf
from tests.support.proxy import Endpoint

_OPENAI = ("/v1/chat/completions", "/v1/completions")
_NEWER = ("/v1/responses", "/v1/messages")


def test_ollama():
    native = "/api/chat", "/api/generate", "/api/embed", "/api/embeddings"
    with gguf.ollama("0.24.0") as server:
        check_real("ollama", server, (*native, *_OPENAI, *_NEWER, "/v1/embeddings"))


@pytest.mark.parametrize("build", [9222, 5649])
def test_llama_cpp(build):
    with gguf.llama_cpp(build, *["--context-shift"] * (build == 9222)) as server:
        check_real(f"llama.cpp-{build}", server, ("/completion", *_OPENAI, *_NEWER))


def test_vllm(request):
    """It needs --generating-vllm, with a server that has --max-model-len 512."""
    server = Endpoint(request.config.getoption("--generating-vllm", skip=True))
    paths = *_OPENAI, *_NEWER, "/v1/chat/completions/batch"
    check_real("vllm", server, paths, Vllm.switches)
