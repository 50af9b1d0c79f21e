"""Images on vLLM's three APIs, and Mistral's tokenizer (`make test-unread`).

With --generating-vllm URL, the images also run. That server must serve SmolVLM-256M-Instruct, or a
shrunken copy with dummy weights, as "smol".
"""

import base64
import io
import json
import random
import shutil

import pytest
from PIL import Image

from tests.support.proxy import ROOT, Endpoint
from tests.support.real import render_server
from tests.support.requests import CHAT, chat
from tests.support.unread import said

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def png(width=800, height=100):
    """Each is new to the server's caches."""
    Image.new("RGB", (width, height), random.getrandbits(24)).save(saved := io.BytesIO(), "PNG")
    return base64.b64encode(saved.getvalue()).decode()


def asking(path, *images, **extra):
    urls = [image and f"data:image/png;base64,{image}" for image in images]
    if path == RESPONSES:
        parts = [
            {"type": "input_image", "image_url": url, "detail": "auto", **extra} for url in urls
        ]
        turn = said("user", [*parts, {"type": "input_text", "text": "What is it?"}])
        return {"model": "smol", "input": [turn], "max_output_tokens": 1}
    sources = [{"type": "base64", "media_type": "image/png", "data": image} for image in images]
    parts = [{"type": "image", "source": source} for source in sources]
    if path == CHAT:
        parts = [{"type": "image_url", "image_url": url and {"url": url}, **extra} for url in urls]
    return chat([*parts, {"type": "text", "text": "What is it?"}], max_tokens=1)


@pytest.fixture(scope="module")
def rendering():
    with render_server(model=VISION) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(shared, rendering):
    return shared.proxy(rendering)


@pytest.fixture(scope="module")
def generating(shared, request):
    return shared.proxy(Endpoint(request.config.getoption("--generating-vllm", skip=True)))


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_images_count_as_they_render(rendering, proxy, path, images):
    body = asking(path, *(png() for _ in range(images)))
    found = proxy.post(f"/admission/check{path}", body).json
    length = len(rendering.post(f"{path}/render", body).json["token_ids"])
    assert (found["admit"], found["total_tokens"], found["unread"]) == (True, length, [])


def test_images_beyond_the_models_length_are_an_overflow(proxy):
    reply = proxy.post(MESSAGES, asking(MESSAGES, *(png(800, 800) for _ in range(8))))
    assert reply.code == "context_length_exceeded"


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_new_image_runs_after_it_was_counted(generating, path):
    body = asking(path, png())
    assert generating.post(f"/admission/check{path}", body).json["admit"]
    reply = generating.post(path, body)
    usage = reply.json["usage"]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == reply.total


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_an_image_is_the_one_that_its_uuid_names(generating, path):
    named = {"uuid": f"{random.getrandbits(64):x}"}
    replies = [
        generating.post(path, asking(path, one, **named)) for one in (png(800, 800), png(), None)
    ]
    for reply in replies:
        usage = reply.json["usage"]
        assert (
            usage.get("prompt_tokens", usage.get("input_tokens")) == reply.total == replies[0].total
        )


def test_mistral_keeps_the_end_of_a_calls_id(start, tmp_path):
    (tekken,) = ROOT.glob(".venv-vllm/lib/*/site-packages/mistral_common/data/tekken_240911.json")
    shutil.copy(tekken, tmp_path / "tekken.json")
    config = {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "vocab_size": 131072,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    call = {
        "id": "call_abc123456789",
        "type": "function",
        "function": {"name": "f", "arguments": "{}"},
    }
    turns = [said("user", "Go."), said("assistant", None, tool_calls=[call])]
    body = chat(messages=[*turns, said("tool", "ok", tool_call_id=call["id"])])
    flags = "--tokenizer-mode", "mistral", "--tool-call-parser", "mistral", "--max-model-len", 4096
    with render_server(*flags, model=tmp_path) as server:
        found = start.proxy(server).post(f"/admission/check{CHAT}", body).json
        length = len(server.post(f"{CHAT}/render", body).json["token_ids"])
    assert found["message"] is None
    assert (found["admit"], found["total_tokens"], found["unread"]) == (True, length, [])
