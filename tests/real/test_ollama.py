"""The proxy in front of real Ollama servers (`make test-gguf`)."""

import hashlib
import json

import ollama as sdk
import pytest

from tests.real.bills import (
    check_a_stopped_response_is_incomplete,
    check_counts_equal_bills,
    check_the_sdks,
)
from tests.support import gguf, tinymodels
from tests.support import plain_conversations as spell
from tests.support.gguf import CONTEXT
from tests.support.inprocess import run
from tests.support.requests import CHAT, COMPLETIONS, chat, completion
from tests.support.servers import words

NATIVE, GENERATE, EMBED = "/api/chat", "/api/generate", "/api/embed"
OVERFLOW = (422, "context_length_exceeded")
ONE_TOKEN = {"stream": False, "options": {"num_predict": 1}}
HISTORY = [{"role": role, "content": words(200)} for role in ("user", "assistant", "user")]


@pytest.fixture(scope="module", params=[*gguf.OLLAMAS, "0.12.6"])
def ollama(request):
    with gguf.ollama(request.param) as server:
        server.is_new = request.param in gguf.OLLAMAS
        gguf.create(server, "embedder", gguf.tiny(tinymodels.write_embedder))
        yield server


@pytest.fixture(scope="module")
def proxy(shared, ollama):
    return shared.proxy(ollama, "--max-body-bytes", "1MiB")


def raw(size, **options):
    return completion(words(size), raw=True, stream=False, options=options)


def verdict(proxy, path, body):
    return proxy.post(f"/admission/check{path}", body).json


def embedding(*conversation):
    return spell.embedding(*conversation) | {"model": "embedder"}


def generate(*conversation):
    return spell.completion(*conversation) | {
        "system": conversation[1],
        "options": {"num_predict": 1},
    }


@pytest.mark.parametrize(
    ("path", "spelling"),
    [
        (NATIVE, spell.ollama_chat),
        (GENERATE, generate),
        (EMBED, embedding),
        (CHAT, spell.openai_chat),
        (COMPLETIONS, spell.completion),
        ("/v1/embeddings", embedding),
        ("/v1/responses", spell.responses),
        ("/v1/messages", spell.messages),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_the_count_is_the_bill(proxy, ollama, path, spelling):
    if path in ("/v1/responses", "/v1/messages") and not ollama.is_new:
        assert ollama.post(path, {}).status == 404
        assert proxy.post(path, chat(input="Hi")).code == "uncountable"
    else:
        is_a_copy = path in (CHAT, "/v1/responses", "/v1/messages")
        is_shown = not is_a_copy or ollama.get("/api/version").json["version"] == "0.24.0"
        check_counts_equal_bills(proxy, path, spelling, is_shown=is_shown)


def test_old_messages_are_dropped_without_the_proxy_and_refused_with_it(proxy, ollama):
    cut = ollama.post(NATIVE, chat(messages=HISTORY, **ONE_TOKEN))
    assert (cut.status, cut.json["prompt_eval_count"] < 450) == (200, True)
    reply = proxy.post(NATIVE, chat(messages=HISTORY, **ONE_TOKEN))
    assert reply.outcome == OVERFLOW
    assert f"maximum context length is {CONTEXT} tokens" in reply.json["error"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (NATIVE, chat(words(600))),
        (NATIVE, chat(MESSAGES=HISTORY, truncate=False, Truncate=True)),
        (GENERATE, completion(words(600), PROMPT=None)),
        (EMBED, {"model": "embedder", "input": ["a", words(600)]}),
        ("/api/embeddings", completion(words(600), model="embedder")),
        ("/v1/embeddings", {"model": "embedder", "input": words(600)}),
        (CHAT, chat(messages=HISTORY, stream=True)),
        (COMPLETIONS, completion(words(600))),
        ("/v1/responses", {"model": "smol", "input": HISTORY}),
        ("/v1/messages", chat(messages=HISTORY, max_tokens=1)),
    ],
    ids=range(10),
)
def test_a_prompt_that_would_be_cut_is_refused_on_every_route(proxy, ollama, path, body):
    absent = path in ("/v1/responses", "/v1/messages") and not ollama.is_new
    assert proxy.post(path, body).outcome == ((422, "uncountable") if absent else OVERFLOW)


def test_a_prompt_that_just_fits_goes_through_and_the_window_does_not_slide(proxy):
    reply = proxy.post(GENERATE, raw(CONTEXT - 1, num_predict=1))
    assert (reply.json["prompt_eval_count"], reply.json["eval_count"]) == (CONTEXT - 1, 1)
    assert proxy.post(GENERATE, raw(CONTEXT, num_predict=1)).outcome == OVERFLOW
    for limit in 0, 4096:
        reply = proxy.post(GENERATE, raw(CONTEXT - 32, num_predict=limit, temperature=0))
        assert (reply.headers["X-Admission-Max-Tokens"], reply.json["eval_count"]) == ("32", 32)
        assert proxy.post(GENERATE, raw(CONTEXT - 31, num_predict=limit)).outcome == OVERFLOW
    assert proxy.post("/api/embeddings", completion(words(CONTEXT - 5), model="embedder")).json[
        "embedding"
    ]


def test_limits_are_read_as_ollama_reads_them(proxy):
    for path, body in (
        (CHAT, chat(max_tokens=0)),
        (CHAT, chat(max_tokens=1, MAX_TOKENS=-1)),
        (CHAT, chat(Max_Tokens=CONTEXT)),
        (NATIVE, chat(options={"num_predict": CONTEXT}, OPTIONS={"seed": 1})),
    ):
        found = verdict(proxy, path, body)
        assert found["max_tokens"] == CONTEXT - found["prompt_tokens"]


def test_a_prompt_that_would_leave_a_stump_of_an_answer_is_too_long(proxy, ollama):
    told = [{"role": "system", "content": "word " * 487}, *chat("Tell a story.")["messages"]]
    assert proxy.post(CHAT, chat(messages=told)).outcome == OVERFLOW
    if ollama.is_new:
        notes = "Notes: " + "The barn is red and old. " * 69 + "\nExplain what a barn is."
        assert proxy.post("/v1/responses", {"model": "smol", "input": notes}).outcome == OVERFLOW
        check_a_stopped_response_is_incomplete(proxy)


def test_max_completion_tokens_is_honoured(proxy):
    reply = proxy.post(CHAT, chat("Name one farm animal.", max_completion_tokens=3, temperature=0))
    assert reply.json["usage"]["completion_tokens"] == 3


def test_the_length_is_the_requests_or_the_models_or_the_servers(proxy):
    def length(model, **options):
        found = verdict(proxy, GENERATE, raw(1, **options) | {"model": model})
        return found["max_tokens"] + found["prompt_tokens"]

    client = sdk.Client(proxy.url)
    assert length("smol", num_ctx=20000) == 8192
    assert length("SMOL:latest") == CONTEXT
    progress = client.create("short", from_="smol", parameters={"num_ctx": 128}, stream=True)
    assert [step.status for step in progress][-1] == "success"
    assert (length("short"), length("short", num_ctx=300)) == (128, 300)
    assert length("smol") == CONTEXT
    client.copy("smol", "short")
    assert length("short") == CONTEXT
    client.delete("short")
    assert proxy.post(NATIVE, chat(model="short")).status == 404


def test_the_preflight_neither_reloads_nor_unloads(proxy, ollama):
    body = completion("7 " * 200, stream=False, options={"num_predict": 1, "num_ctx": 600})
    assert verdict(proxy, GENERATE, body | {"keep_alive": 0})["admit"]
    loaded = {one["name"]: one["context_length"] for one in ollama.get("/api/ps").json["models"]}
    assert loaded["smol:latest"] == 600
    assert proxy.post(GENERATE, {"model": "smol", "keep_alive": 0}).json["done_reason"] == "unload"


def test_a_foreign_host_is_still_turned_away(proxy):
    for headers, status in ({"Host": "pages.example"}, 403), ({"Host": "localhost:1"}, 200):
        assert proxy.get("/api/tags", headers).status == status
        assert proxy.post(NATIVE, chat(**ONE_TOKEN), headers).status == status


def test_a_refusal_is_readable_by_the_pages_that_ollama_allows(proxy):
    for page, allowed in ("http://localhost:3000", True), ("https://pages.example", False):
        reply = proxy.post(NATIVE, b"{", {"Origin": page})
        assert reply.headers["Access-Control-Allow-Origin"] == (page if allowed else None)


def test_a_file_over_the_body_limit_is_uploaded(proxy):
    blob = b"weights" * 1_000_000
    path = f"/api/blobs/sha256:{hashlib.sha256(blob).hexdigest()}"
    assert proxy.post(path, blob).status in (200, 201)
    assert proxy.send("HEAD", path).status == 200


def test_what_cannot_be_counted_is_refused_by_name(proxy, ollama):
    assert proxy.post("/v1/audio/transcriptions", {}).code == "route_not_guarded"
    assert proxy.post("/api/unheard-of", {}).code == "route_not_guarded"
    blind = completion(images=["AAAA"], **ONE_TOKEN)
    is_taken = ollama.post(GENERATE, blind).status == 200
    assert ("`images[0]`" if is_taken else "multimodal") in proxy.post(GENERATE, blind).json[
        "error"
    ]
    assert "`model`" in proxy.post(NATIVE, chat(model="big:cloud")).json["error"]


def test_the_sdks(proxy, ollama):
    check_the_sdks(proxy, has_messages=ollama.is_new)
    client = sdk.Client(proxy.url)
    assert list(client.chat(**chat(), options={"num_predict": 2}, stream=True))[-1].done
    with pytest.raises(sdk.ResponseError, match=f"maximum context length is {CONTEXT} tokens"):
        client.chat("smol", HISTORY)


def test_doctor_and_check(proxy, ollama):
    assert proxy.get("/admission/limits").json["server"] == "ollama"
    done = run("doctor", "--upstream", ollama.url, "--model", "smol")
    assert (done.returncode, "Ollama at" in done.stdout) == (0, True)
    lines = "\n".join(json.dumps(chat(words(size))) for size in (10, 700)).encode()
    done = run("check", "-", "--json", "--upstream", ollama.url, stdin=lines)
    short, long = (json.loads(line)["prompt_tokens"] for line in done.stdout.splitlines())
    assert (done.returncode, abs(long - short - 690) <= 1) == (1, True)


def test_a_version_that_ignores_truncate_is_never_ready(start):
    with gguf.ollama("0.11.4") as old:
        proxy = start.proxy(old, ready=False)
        assert "0.12.6 or later" in proxy.wait_not_ready("0.11.4 ignores `truncate`")
        assert proxy.post(NATIVE, chat()).outcome == (503, "not_ready")
