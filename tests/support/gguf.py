"""Real Ollama and llama.cpp servers from conda-forge, in the folder that the Makefile fills."""

import contextlib
import json
import os
import re
import subprocess
import zlib
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from ollama import Client

from admission.backends.probe import version_in
from admission.testing.simulator import MODEL
from tests.support import tinymodels
from tests.support.proxy import ROOT, free_port
from tests.support.real import serving

HOME = ROOT / ".venv-gguf"
CONTEXT = 512
# The newest that conda-forge has. A later release joins the tests once it is unpacked beside it.
_CONVERTER = "0.24.0"
_UNPACKED = {path.name.removeprefix("ollama-") for path in HOME.glob("ollama-*")}
OLLAMAS = sorted(
    (one for one in {_CONVERTER, *_UNPACKED} if version_in(one) >= version_in(_CONVERTER)),
    key=version_in,
)
# Asked for by name, since a mirror of the hub may serve a model's files and not list them.
_PUBLISHED_FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
# It ends on a line break, as Gemma 3's does.
AS_GEMMA3 = (
    "{{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n"
    "{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>model\n"
)
# It prints every part of a request, so that a translation which loses one is miscounted.
PRINTS_ALL = """{{ if .Tools }}Tools: {{ range .Tools }}{{ . }}
{{ end }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }} {{ .ToolName }}
{{ .Thinking }}{{ .Content }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
_MODELFILE = 'FROM {weights}\nTEMPLATE """{template}"""\nPARAMETER num_thread 1\n'


@contextlib.contextmanager
def ollama(version, context=CONTEXT):
    weights()
    with _ollama(version, context) as server:
        yield server


def llama_cpp(build, *flags, model=None):
    program = HOME / f"llama.cpp-{build}/bin/llama-server"
    sizes = ["--ctx-size", 2 * CONTEXT, "--parallel", 2, "--threads", 1, "--threads-batch", 1]
    served = ["--model", model or weights(), "--alias", "smol", "--host", "127.0.0.1", "--jinja"]
    return serving([program, *served, *sizes, *flags], "/health")


def tiny(write=tinymodels.write_llama, *arguments):
    path = HOME / f"{write.__name__}-{zlib.crc32(repr(arguments).encode())}.gguf"
    if not path.exists():
        write(unfinished := path.with_suffix(f".{os.getpid()}"), *arguments)
        unfinished.replace(path)
    return path


def create(server, name, *files, template=None, **parameters):
    """Make an Ollama model of GGUF files, or of the tiny one."""
    client = Client(server.url)
    blobs = {path.name: client.create_blob(path) for path in files or [tiny()]}
    client.create(name, files=blobs, template=template, parameters={"num_thread": 1, **parameters})


def convert(name, published):
    """Make an Ollama model of published weights whose files lie in several folders."""
    folder = Path(snapshot_download(published, allow_patterns=["*.json", "model.safetensors"]))
    with _ollama(_CONVERTER) as server:
        client, files = Client(server.url), filter(Path.is_file, folder.rglob("*"))
        blobs = {str(path.relative_to(folder)): client.create_blob(path) for path in files}
        client.create(name, files=blobs, parameters={"num_thread": 1})


def loads(server):
    """How often Ollama has loaded a model."""
    return len(
        re.findall(rb'msg="starting llama-server"|request="{Operation:commit', server.said())
    )


@cache
def weights():
    """The GGUF file, which Ollama makes from the published weights when it creates "smol"."""
    manifest = HOME / "models/manifests/registry.ollama.ai/library/smol/latest"
    if not manifest.exists():
        folder = HOME / "weights"
        for name in _PUBLISHED_FILES:
            hf_hub_download(MODEL, name, local_dir=folder)
        (HOME / "Modelfile").write_text(_MODELFILE.format(weights=folder, template=PRINTS_ALL))
        with _ollama(_CONVERTER) as server:
            create = [_program(_CONVERTER), "create", "smol", "--file", HOME / "Modelfile"]
            env = os.environ | {"OLLAMA_HOST": server.url, "HOME": str(HOME)}
            subprocess.run(create, env=env, check=True, capture_output=True)
    largest = max(json.loads(manifest.read_bytes())["layers"], key=lambda layer: layer["size"])
    return HOME / "models/blobs" / largest["digest"].replace(":", "-")


def _program(version):
    return HOME / f"ollama-{version}/bin/ollama"


def _ollama(version, context=CONTEXT):
    port = free_port()
    env = {
        "HOME": str(HOME),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(HOME / "models"),
        "OLLAMA_CONTEXT_LENGTH": str(context),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",
        "OMP_NUM_THREADS": "1",
    }
    return serving([_program(version), "serve"], "/api/version", env=env, port=port)
