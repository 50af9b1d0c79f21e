"""Real servers, from the environments that the Makefile installs."""

import os
import subprocess
import tempfile
from contextlib import contextmanager

from admission.testing.simulator import MODEL
from tests.support.proxy import ROOT, Endpoint, eventually, free_port

_NO_GPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@contextmanager
def serving(command, ready_path):
    """Run a command that takes --port, until the block ends."""
    server = Endpoint(f"http://127.0.0.1:{free_port()}")
    command = [*map(str, command), "--port", str(server.port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=os.environ | _NO_GPU, stdout=log, stderr=log) as process,
    ):

        def answers():
            if process.poll() is not None:
                log.seek(0)
                raise RuntimeError(log.read()[-3000:].decode(errors="replace"))
            try:
                return server.get(ready_path).status == 200
            except OSError:
                return False

        try:
            eventually(answers, patience=600)
            yield server
        finally:
            process.kill()


def render_server(*flags):
    """vLLM's frontend with no engine: /tokenize and the /render routes."""
    launch = [
        ROOT / ".venv-vllm/bin/vllm",
        "launch",
        "render",
        MODEL,
        "--served-model-name",
        "smol",
    ]
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    return serving([*launch, *tools, "--host", "127.0.0.1", *flags], "/health")
