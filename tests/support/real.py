"""Real servers, from the environments that the Makefile installs."""

import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress

from admission.testing.simulator import MODEL
from tests.support.proxy import ROOT, Endpoint, eventually, free_port

_NO_GPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    "DO_NOT_TRACK": "1",
}
# Real chat templates, from Hugging Face's trl package, which the Makefile unpacks.
FAMILIES = ("gemma3", "gptoss", "phi3", "qwen3", "llama3_1", "mistral_v3", "glm4moe")


def real_template(family):
    return ROOT / f".venv-templates/trl/chat_templates/{family}.jinja"


@contextmanager
def serving(command, ready_path, env=None, port=None):
    """Run a server until the block ends. Unless `port` is given, the command takes --port."""
    server = Endpoint(f"http://127.0.0.1:{port or free_port()}")
    command = [*map(str, command), *(() if port else ("--port", str(server.port)))]
    env = os.environ | _NO_GPU | (env or {})
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log, process_group=0) as process,
    ):

        def answers():
            if process.poll() is not None:
                log.seek(0)
                raise RuntimeError(log.read()[-3000:].decode(errors="replace"))
            try:
                return server.get(ready_path).status == 200
            except OSError:
                return False

        server.said = lambda: os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)
        try:
            eventually(answers, patience=600)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # it may have started runners of its own


def render_server(*flags, model=MODEL, environment=".venv-vllm", env=None):
    """vLLM's frontend with no engine: /tokenize and the /render routes."""
    program = ROOT / environment / "bin/vllm"
    launch = [program, "launch", "render", model, "--served-model-name", "smol"]
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    return serving([*launch, *tools, "--host", "127.0.0.1", *flags], "/health", env)
