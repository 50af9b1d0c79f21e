"""Small stand-ins for each kind of server. tests/contract holds them to recordings of real ones."""

from functools import partial

from admission.testing.simulator import MODEL
from tests.standins.llamacpp import LlamaCpp
from tests.standins.ollama import Ollama
from tests.standins.others import Generic, KServe, Sglang
from tests.standins.shim import Shim
from tests.standins.vllm import Scorer, Vllm


def _counted_locally(length):
    server = Vllm(length)
    server.needs = "--tokenizer", MODEL
    return server


# By the name of the kind, and then of the case. Each is made from a length in tokens.
STAND_INS = {
    "vllm": {"vllm": partial(Scorer, "paired", model=MODEL), "vllm-tokenizer": _counted_locally},
    "shim": {"shim": Shim},
    "ollama": {"ollama": Ollama},
    "llama.cpp": {
        "llama.cpp-9222": LlamaCpp,
        "llama.cpp-5649": partial(LlamaCpp, build=5649),
        "llama.cpp-start-token": partial(LlamaCpp, adds_start_token=True),
    },
    "sglang": {"sglang": Sglang},
    "kserve": {"kserve": KServe},
    "generic": {"generic": Generic},
}
MAKERS = {name: make for cases in STAND_INS.values() for name, make in cases.items()}
