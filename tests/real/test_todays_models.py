"""Thinking, vision and rerank models on real Ollama and llama.cpp (`make test-gguf`)."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from admission.core.advice import roomy_length
from tests.real.test_images import asking, png
from tests.support import gguf, tinymodels
from tests.support.gguf import CONTEXT
from tests.support.requests import CHAT, COMPLETIONS, chat, completion
from tests.support.servers import words
from tests.support.sweep import ALLOW_ALL, MAKERS, Maker, billed, spelled
from tests.support.unread import GO, said

NATIVE, RESPONSES, MESSAGES = "/api/chat", "/v1/responses", "/v1/messages"
ONE_TOKEN = {"stream": False, "options": {"num_predict": 1}}
# The words "Well" and "you" stand for its thinking tags.
THINKER = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ if .Thinking }}Well{{ .Thinking }}you"
    "{{ end }}{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\nWell"
)
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 900}


@pytest.fixture(scope="module", params=gguf.OLLAMAS)
def ollama(request):
    thinks = gguf.tiny(tinymodels.write_llama, (("Well", "Ġso"), ("Ġso", "you")))
    with gguf.ollama(request.param) as server:
        gguf.create(server, "thinker", thinks, template=THINKER)
        gguf.create(server, "agent", template=GO["agent"])
        gguf.create(server, "unguarded", template="{{ .Tools }}" + GO["agent"])
        sees = gguf.tiny(), gguf.tiny(tinymodels.write_projector)
        gguf.create(server, "seer", *sees, template=GO["agent"])
        gguf.create(server, "roomy-seer", *sees, template=GO["agent"], num_ctx=4096)
        gguf.create(server, "gemma3", gguf.tiny(tinymodels.write_gemma3), template=gguf.AS_GEMMA3)
        gguf.create(server, "embedder", gguf.tiny(tinymodels.write_embedder))
        gguf.create(server, "broken", gguf.tiny(tinymodels.write_broken))
        yield server


@pytest.fixture(scope="module")
def proxy(shared, ollama):
    return shared.proxy(ollama, *ALLOW_ALL)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (NATIVE, {"stream": False, "format": NUMBERS}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": NUMBERS}}}),
        (
            RESPONSES,
            {"input": words(300), "text": {"format": {"type": "json_schema", "schema": NUMBERS}}},
        ),
    ],
    ids=range(3),
)
def test_a_thinking_model_with_a_format_does_not_slide(proxy, path, fields):
    reply = proxy.post(path, chat(words(300), model="thinker", **fields))
    read = int(
        re.findall(rb'"(?:prompt_eval_count|prompt_tokens|input_tokens)":(\d+)', reply.body)[0]
    )
    limit = int(reply.headers["X-Admission-Max-Tokens"])
    assert reply.total < read < read + limit <= CONTEXT
    assert proxy.metric("admission_count_mismatches_total") == 0


@pytest.mark.parametrize("model", ["agent", "unguarded", "thinker", "gemma3"])
@pytest.mark.parametrize("path", MAKERS)
def test_a_request_fares_the_same_through_the_proxy(ollama, proxy, path, model):
    wishes = {
        CHAT: [{"reasoning_effort": one} for one in ("none", "low", "minimal", "xhigh")],
        RESPONSES: [{"reasoning": {"effort": one}} for one in ("none", "low", "xhigh")],
        MESSAGES: [{"thinking": {"type": "enabled"}}, {"output_config": {"effort": "high"}}],
    }.get(path, [{"think": True}, {"think": False}])
    wishes.append({})
    for seed in range(10):
        request = MAKERS[path](Maker(f"{model} {seed}")) | wishes[seed % len(wishes)]
        body = spelled(request | {"model": model})
        direct, reply = ollama.post(path, body), proxy.post(path, body)
        assert reply.status == direct.status, (reply.body, body)
        assert reply.status != 200 or reply.total == billed(ollama, path, body), body


@pytest.mark.parametrize("path", [NATIVE, "/api/generate", CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_a_refusal_has_the_true_size_and_a_context_that_fits(ollama, proxy, path):
    text = words(700)
    body = chat(text, prompt=text, input=text, model="agent", max_tokens=1, max_output_tokens=1)
    refused = proxy.post(path, body | ONE_TOKEN)
    roomy = {"stream": False, "options": {"num_predict": 1, "num_ctx": refused.total + 1}}
    assert refused.total == billed(ollama, NATIVE, body | roomy)
    assert (refused.headers["X-Admission-Exact"], b"at least" in refused.body) == (None, False)
    is_native = path.startswith("/api/")
    cure = b'num_ctx\\": %d' if is_native else b"OLLAMA_CONTEXT_LENGTH=%d"
    assert cure % roomy_length(refused.total + 1) in refused.body
    assert not is_native or proxy.post(path, body | roomy).status == 200


def test_two_clients_with_different_lengths_load_the_model_once_for_a_request(ollama, proxy):
    def talk(length):
        options = {"num_predict": 1, "num_ctx": length}
        return [proxy.post(NATIVE, chat(model="agent", options=options)).status for _ in range(4)]

    before = gguf.loads(ollama)
    with ThreadPoolExecutor(2) as clients:
        assert list(clients.map(talk, (768, 1024))) == [[200] * 4] * 2
    assert 2 <= gguf.loads(ollama) - before <= 8


def test_a_prompt_beyond_the_trained_length_is_said_to_be(proxy):
    assert b"was trained for 65536" in proxy.post(NATIVE, chat(words(66000), model="agent")).body


def test_a_model_that_does_not_load_is_reported_with_the_reason(ollama, proxy):
    reason = ollama.post(NATIVE, chat(model="broken")).json["error"]
    assert reason[:30] in proxy.post(NATIVE, chat(model="broken")).json["error"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/api/embed", {}),
        ("/api/embed", {"dimensions": 8}),
        ("/v1/embeddings", {}),
        ("/v1/embeddings", {"encoding_format": "base64"}),
    ],
    ids=range(4),
)
def test_an_embedding_made_of_the_preflights_is_the_servers_own(ollama, proxy, path, fields):
    def timeless(reply):
        return {key: value for key, value in reply.json.items() if "duration" not in key}

    body = {"model": "embedder", "input": ["One.", "Two, and three."], **fields}
    reply = proxy.post(path, body)
    assert (reply.status, timeless(reply)) == (200, timeless(ollama.post(path, body)))


@pytest.mark.parametrize("size", [2000, 2100])
def test_an_embedding_is_whole_or_refused_with_the_limit_that_applies(ollama, proxy, size):
    body = {"model": "embedder", "input": words(size), "options": {"num_ctx": 4096}}
    direct, reply = (
        ollama.post("/api/embed", body | {"truncate": False}),
        proxy.post("/api/embed", body),
    )
    assert (reply.status == 200) == (direct.status == 200)
    if reply.status != 200:
        said = reply.json["error"]
        assert int(re.search(r"at least (\d+)", said)[1]) <= size
        body["options"] = json.loads(re.search(r"\{.*\}", said)[0])
        reply = proxy.post("/api/embed", body)
    assert (reply.status, reply.total) == (200, size), reply.body


def test_a_message_between_a_call_and_its_output_is_counted(ollama, proxy):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "Done."}
    items = [said("user", "Hi"), call, said("assistant", "Wait."), output]
    body = {"model": "agent", "input": items, "max_output_tokens": 1}
    reply = proxy.post(RESPONSES, body)
    assert (reply.status, reply.total) == (200, billed(ollama, RESPONSES, body))


@pytest.mark.parametrize("model", ["agent", "gemma3"])
def test_a_chat_at_the_edge_of_the_context_has_its_true_size(ollama, proxy, model):
    around = billed(ollama, NATIVE, chat(words(1), model=model, **ONE_TOKEN)) - 1
    for size in range(CONTEXT - 1, CONTEXT + 3):
        reply = proxy.post(NATIVE, chat(words(size - around), model=model, **ONE_TOKEN))
        assert (reply.status, reply.total) == (200 if size < CONTEXT else 422, size)
        assert b"at least" not in reply.body


def test_a_vision_model_has_a_context_of_at_least_2048(ollama, proxy):
    body = chat(words(700), model="seer", stream=False, options={"num_predict": 1, "num_ctx": 512})
    assert proxy.post(NATIVE, body).status == 200
    # Old messages are still dropped at the length that was asked for.
    body["messages"] = [said(role, words(300)) for role in ("user", "assistant", "user")]
    assert billed(ollama, NATIVE, body) < 512
    assert billed(proxy, NATIVE, body) > 900


@pytest.mark.parametrize("path", [NATIVE, CHAT, RESPONSES, MESSAGES])
def test_images_on_ollama_are_counted(ollama, proxy, path):
    native = chat(messages=[said("user", "What?", images=[png()])], **ONE_TOKEN)
    body = (native if path == NATIVE else asking(path, png())) | {"model": "roomy-seer"}
    reply = proxy.post(path, body)
    assert (reply.total, reply.headers["X-Admission-Unread"]) == (billed(ollama, path, body), None)


@pytest.mark.parametrize("path", [NATIVE, "/api/generate"])
def test_a_refusal_of_a_prompt_with_images_has_its_true_size(ollama, proxy, path):
    turns = [said(role, words(900), images=[png()]) for role in ("user", "assistant", "user")]
    given = (
        {"messages": turns} if path == NATIVE else {"prompt": words(2500), "images": [png()] * 2}
    )
    body = {"model": "seer", **given, **ONE_TOKEN}
    refused = proxy.post(path, body)
    roomy = body | {"options": {"num_predict": 1, "num_ctx": 8192}}
    assert (refused.total, b"at least" in refused.body) == (billed(ollama, path, roomy), False)


def test_no_message_is_dropped_for_a_guess_at_images(ollama, proxy):
    turns = [said(role, words(9), images=[png()]) for role in ("user", "assistant", "user")]
    body = chat(messages=turns, model="seer", **ONE_TOKEN)
    reply = proxy.post(NATIVE, body)
    assert billed(ollama, NATIVE, body) < reply.total == reply.json["prompt_eval_count"]
    # This route has no switch that forbids the cut.
    body = asking(CHAT, png()) | {"model": "seer"}
    body["messages"] *= 3
    assert proxy.post(CHAT, body).code == "context_length_exceeded"


def test_images_on_llama_cpp_are_counted(start):
    flags = "--mmproj", gguf.tiny(tinymodels.write_projector), "--chat-template", "chatml"
    with gguf.llama_cpp(9222, *flags, model=gguf.tiny()) as server:
        proxy = start.proxy(server)
        for path in CHAT, RESPONSES, MESSAGES:
            reply = proxy.post(path, body := asking(path, png(), png()))
            assert (reply.status, reply.total) == (200, billed(server, path, body)), reply.body
        refused = proxy.post(CHAT, asking(CHAT, *(png() for _ in range(60))))
        assert f"--ctx-size {2 * roomy_length(refused.total + 1)} --parallel 2" in refused.message


@pytest.mark.parametrize("path", ["/rerank", "/v1/reranking"])
def test_rerank_on_llama_cpp_is_counted_against_the_batch(start, path):
    flags = "--rerank", "--ubatch-size", 128, "--batch-size", 128
    with gguf.llama_cpp(9222, *flags, model=gguf.tiny(tinymodels.write_reranker)) as server:
        proxy, body = start.proxy(server), {"query": "Why?", "documents": ["So.", words(100)]}
        assert proxy.post(path, body).total == billed(server, path, body)
        refused = proxy.post(path, body := body | {"documents": ["So.", words(200)]})
        assert server.post(path, body).status == 500
        assert ("`documents[1]`" in refused.message, "--ubatch-size" in refused.message) == (
            True,
            True,
        )


def test_an_embedding_over_llama_cpps_batch_is_refused(start):
    flags = "--embeddings", "--pooling", "mean", "--ubatch-size", 128, "--batch-size", 128
    with gguf.llama_cpp(9222, *flags, model=gguf.tiny()) as server:
        proxy = start.proxy(server)
        replies = [proxy.post("/v1/embeddings", completion(input=words(n))) for n in (128, 129)]
    assert [reply.status for reply in replies] == [200, 422]
    assert "--ubatch-size 1024" in replies[1].message
