"""The proxy in front of real llama.cpp servers (`make test-gguf`)."""

import json

import pytest

from tests.real.bills import (
    check_a_stopped_response_is_incomplete,
    check_counts_equal_bills,
    check_the_sdks,
    logged,
)
from tests.support import gguf
from tests.support import plain_conversations as spell
from tests.support.gguf import CONTEXT
from tests.support.inprocess import run
from tests.support.requests import CHAT, COMPLETIONS, DATA, chat, completion
from tests.support.servers import words

NATIVE = "/completion"
OVERFLOW = (422, "context_length_exceeded")
NEW_ROUTES = ("/v1/responses", "/responses", "/v1/messages")
START_TOKEN = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")


@pytest.fixture(scope="module", params=[9222, 5649])
def server(request):
    """Its two slots have half of --ctx-size each. It adds a start token, and its window slides."""
    slides = ["--context-shift"] if request.param == 9222 else []
    template = ("--chat-template-file", DATA / "probe-template.jinja")
    with gguf.llama_cpp(request.param, *START_TOKEN, *template, *slides) as server:
        server.is_new = request.param == 9222
        yield server


@pytest.fixture(scope="module")
def proxy(shared, server):
    return shared.proxy(server)


@pytest.mark.parametrize(
    ("path", "spelling"),
    [
        (CHAT, spell.openai_chat),
        ("/chat/completions", spell.openai_chat),
        (COMPLETIONS, spell.completion),
        (NATIVE, spell.completion),
        ("/completions", spell.completion),
        ("/v1/responses", spell.responses),
        ("/v1/messages", spell.messages),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_the_count_is_the_bill(proxy, server, path, spelling):
    if path in NEW_ROUTES and not server.is_new:
        assert proxy.post(path, chat(input="Hi", max_tokens=1)).status == 404
    else:
        # A Messages stream has no bill if its first token is only part of a character.
        check_counts_equal_bills(proxy, path, spelling, streams=path != "/v1/messages")


@pytest.mark.parametrize("prompt", [[1, 2, 3], ["a", 5, "b c"], [5, "b"]])
def test_a_list_with_token_ids_is_one_prompt(proxy, prompt):
    reply = proxy.post(NATIVE, {"prompt": prompt, "n_predict": 1})
    assert reply.total == reply.json["tokens_evaluated"]


def test_a_list_of_prompts_is_not_held_to_a_bill_for_one_of_them(proxy, server):
    path = COMPLETIONS if server.is_new else NATIVE
    reply = proxy.post(path, completion(["a", words(9)], max_tokens=1))
    assert (reply.status, reply.total) == (200, 12)
    assert logged(proxy, reply)["verdict"] == "admitted"
    assert proxy.metric("admission_count_mismatches_total") == 0


def test_an_old_build_cuts_a_long_prompt_without_the_proxy(server):
    reply = server.post(CHAT, chat(words(700), max_tokens=1))
    assert reply.status == 400 if server.is_new else reply.json["usage"]["prompt_tokens"] < CONTEXT


@pytest.mark.parametrize(
    "path",
    [CHAT, "/chat/completions", "/api/chat", COMPLETIONS, NATIVE, "/completions", *NEW_ROUTES],
)
def test_a_prompt_that_would_be_cut_is_refused_under_every_alias(proxy, server, path):
    reply = proxy.post(path, chat(words(700), prompt=words(700), input=words(700), max_tokens=1))
    absent = path == "/v1/messages" and not server.is_new
    assert reply.outcome == ((404, "invalid_request") if absent else OVERFLOW)


def test_a_prompt_that_just_fits_goes_through_and_the_window_does_not_slide(proxy, server):
    def ids(size, **fields):
        return {"prompt": [7] * size, "ignore_eos": True, **fields}

    assert server.post(NATIVE, ids(CONTEXT - 5, n_predict=9)).json["tokens_predicted"] == 9
    assert proxy.post(NATIVE, ids(CONTEXT - 1, n_predict=1)).json["tokens_evaluated"] == CONTEXT - 1
    assert proxy.post(NATIVE, ids(CONTEXT, n_predict=1)).outcome == OVERFLOW
    answer = proxy.post(NATIVE, ids(CONTEXT - 32, n_predict=4096)).json
    assert (answer["tokens_predicted"], answer["truncated"]) == (32, False)
    assert proxy.post(NATIVE, ids(CONTEXT - 31)).outcome == OVERFLOW


def test_limits_are_read_as_this_build_reads_them(proxy):
    def generated(**limits):
        reply = proxy.post(CHAT, chat(words(CONTEXT - 50), ignore_eos=True, **limits))
        return reply.code or reply.json["usage"]["completion_tokens"], CONTEXT - reply.total

    tokens, room = generated(n_predict=-1, max_tokens=1)
    assert tokens == room > 2
    assert generated(max_tokens="1")[0] == room
    assert generated(n_predict=1, max_tokens=9000)[0] == 1
    assert generated(n_predict=9000, max_tokens=1)[0] == room
    assert generated(max_completion_tokens=2)[0] == 2


def test_what_cannot_be_counted_is_refused_by_name(proxy):
    for path in "/infill", "/rerank", "/v1/reranking", "/unheard-of":
        assert proxy.post(path, {"query": "a", "documents": ["a"]}).outcome == (
            403,
            "route_not_guarded",
        )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert proxy.post(CHAT, chat([image])).code == "invalid_request"
    assert proxy.post(CHAT, chat([{"type": "video_url"}])).code == "uncountable"
    assert proxy.post(CHAT, chat(messages=[{"role": "user"}])).status == 400


def test_the_sdks(proxy, server):
    check_the_sdks(proxy, has_messages=server.is_new)


def test_doctor_and_check(proxy, server):
    assert proxy.get("/admission/limits").json["server"] == "llama.cpp"
    done = run("doctor", "--upstream", server.url)
    assert (done.returncode, "llama.cpp at" in done.stdout) == (0, True)
    line = json.dumps(completion(words(700))).encode()
    done = run("check", "-", "--json", "--upstream", server.url, stdin=line)
    assert (done.returncode, json.loads(done.stdout)["prompt_tokens"]) == (1, 701)


@pytest.mark.parametrize("build", [9222, 5649])
def test_embeddings_behind_a_key(start, build):
    with gguf.llama_cpp(build, "--embeddings", "--pooling", "mean", "--api-key", "k") as server:
        assert start.proxy(server, ready=False).wait_not_ready("pass --upstream-api-key")
        proxy = start.proxy(server, "--upstream-api-key", "k")
        for body in spell.Conversations(6).each(spell.embedding):
            reply = proxy.post("/v1/embeddings", body, {"Authorization": "Bearer k"})
            if build == 9222:
                assert reply.total == reply.json["usage"]["prompt_tokens"]
            else:  # It cannot embed with this model, so it gives no bill.
                assert (reply.status, reply.message) == (500, "Invalid input batch.")
        for path in "/v1/embeddings", "/embeddings", "/embedding":
            reply = proxy.post(path, {"content": ["a", words(700)]})
            assert (reply.outcome, "`content[1]` has 700" in reply.message) == (OVERFLOW, True)


def test_a_response_that_stops_at_the_proxys_limit_is_incomplete(proxy, server):
    if not server.is_new:
        pytest.skip("this build has no Responses route")
    check_a_stopped_response_is_incomplete(proxy)
