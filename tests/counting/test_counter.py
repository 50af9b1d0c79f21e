"""--tokenizer, with /tokenize as the authority and with no /tokenize at all."""

import json

import pytest
from aiohttp import web

from admission.counting import bound
from admission.testing.simulator import MODEL
from tests.support import agents
from tests.support.inprocess import soon
from tests.support.requests import (
    CHAT,
    COMPLETIONS,
    RECORDED,
    STATES,
    SYSTEM_ONE,
    chat,
    completion,
    decision,
)
from tests.support.servers import tokenizer, words

LOCAL = ("--tokenizer", MODEL)
OPENAI_CHAT = f"/openai{CHAT}"


@pytest.fixture
async def proxy(serve, shared, shared_vllm):
    return await serve(shared.shim(shared_vllm), *LOCAL)


@pytest.fixture(scope="module")
def odd_tokenizer(tmp_path_factory):
    """It agrees on the sample texts, and takes "zyxwv" for one token."""
    folder = tmp_path_factory.mktemp("odd")
    tokenizer(MODEL).save_pretrained(folder)
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    saved["added_tokens"].append(saved["added_tokens"][0] | {"id": 49152, "content": "zyxwv"})
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


async def local_state(proxy):
    return (await proxy.get("/admission/limits")).json["counting"]["local"]


async def calls_to_count(proxy, vllm, path, body):
    """The calls for a request whose form has had its crosscheck."""
    await proxy.verdict(path, body)
    vllm.seen.clear()
    assert (await proxy.post(f"/admission/check{path}", body)).json["admit"]
    return len(vllm.counted())


async def test_local_counts_are_what_the_real_vllm_billed(proxy):
    counted = {one["name"]: (await proxy.post(one["path"], one["body"])).total for one in RECORDED}
    assert counted == {one["name"]: one["prompt_tokens"] for one in RECORDED}
    assert (await local_state(proxy))["in_use"]


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
async def test_decisions_are_counted_without_asking_vllm(proxy, vllm, state):
    assert await calls_to_count(proxy, vllm, SYSTEM_ONE, decision(state, 3)) == 0
    reply = await proxy.post(SYSTEM_ONE, decision(state, 3))
    assert reply.total == reply.json["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "calls"),
    [
        (CHAT, chat(words(5000)), 0),
        (COMPLETIONS, completion(["a", "\x04"]), 0),
        ("/v1/embeddings", {"input": "Hi"}, 0),
        (CHAT, chat(reasoning_effort="low"), 0),
        (CHAT, chat(chat_template_kwargs={"persona": "clerk"}), 0),
        (CHAT, chat(chat_template="{{ 1 }}"), 1),
        (CHAT, chat(add_generation_prompt="yes"), 1),
        (CHAT, chat([{"type": "image_url", "image_url": {"url": "data:,"}}]), 1),
    ],
)
async def test_what_cannot_be_rendered_exactly_still_goes_to_tokenize(
    proxy, vllm, path, body, calls
):
    assert await calls_to_count(proxy, vllm, path, body) == calls


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, SYSTEM_ONE])
async def test_a_lone_surrogate_is_the_clients_mistake(proxy, path):
    assert (
        await proxy.post(path, chat("\ud800", prompt="\ud800") | decision("\ud800"))
    ).code == "invalid_request"


async def test_another_models_tokenizer_is_never_used(serve, vllm):
    proxy = await serve(vllm, "--tokenizer", "ibm-granite/granite-3.3-2b-instruct")
    assert (await proxy.post(CHAT, chat())).total == 31
    assert not (await local_state(proxy))["in_use"]
    assert await proxy.metric("admission_local_tokenizer_disagreed") == 1
    assert await soon(lambda: proxy.events("local_tokenizer_off"))


async def test_another_chat_template_leaves_text_local_and_chat_to_vllm(serve, vllm, tmp_path):
    tokenizer(MODEL).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    proxy = await serve(vllm, "--tokenizer", tmp_path)
    assert await calls_to_count(proxy, vllm, COMPLETIONS, completion()) == 0
    assert await calls_to_count(proxy, vllm, CHAT, chat()) == 1
    assert (await local_state(proxy))["used_for"] == ["special_tokens", "text"]


async def test_an_odd_bill_is_checked_against_tokenize_and_local_counting_goes_on(serve, vllm):
    proxy = await serve(vllm, *LOCAL)
    await proxy.verdict(CHAT, chat())
    vllm.seen.clear()
    vllm.answer(CHAT, {"usage": {"prompt_tokens": 33}})
    assert (await proxy.post(CHAT, chat())).status == 200
    (asked,) = await soon(lambda: vllm.received("/tokenize"))
    assert asked.json["messages"] == chat()["messages"]
    assert len(proxy.events("count_mismatch")) == 1
    assert await calls_to_count(proxy, vllm, COMPLETIONS, completion()) == 0
    assert await proxy.metric("admission_local_tokenizer_disagreed") == 0


@pytest.mark.parametrize("ending", [b"", b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n'])
async def test_the_usage_in_an_unfinished_stream_is_no_bill(serve, vllm, ending):
    proxy = await serve(vllm, *LOCAL)
    first_prompt = b'data: {"usage": {"prompt_tokens": 2}}\n\n'
    vllm.answer(COMPLETIONS, first_prompt + ending, content_type="text/event-stream")
    assert (await proxy.post(COMPLETIONS, completion(["a a", "a"], stream=True))).total == 3
    assert "billed_tokens" not in (await soon(lambda: proxy.events("request")))[0]
    assert await proxy.metric("admission_count_mismatches_total") == 0


async def test_a_count_that_tokenize_contradicts_ends_local_counting(serve, vllm, odd_tokenizer):
    proxy = await serve(vllm, "--tokenizer", odd_tokenizer)
    await proxy.verdict(CHAT, chat())
    assert (await proxy.post(CHAT, chat("zyxwv"))).status == 200
    await soon(lambda: proxy.events("local_tokenizer_off"))
    assert "31 tokens where /tokenize gave 34" in (await local_state(proxy))["disagreement"]
    assert await proxy.metric("admission_local_tokenizer_disagreed") == 1
    assert await calls_to_count(proxy, vllm, COMPLETIONS, completion()) == 1

    vllm.answer("/health", {}, 503)
    await proxy.wait_not_ready()
    vllm.instead.clear()
    assert not (await local_state(await proxy.wait_ready()))["in_use"]


async def test_huge_text_that_shows_only_once_rendered_gets_a_lower_bound(proxy):
    reply = await proxy.post(CHAT, chat("\x04" + words(3_000_000) + "</think>"))
    assert (reply.status, reply.headers["X-Admission-Exact"]) == (422, "false")
    assert 32000 < reply.longest < 100_000


async def test_a_sound_answer_is_not_lost_to_a_wrong_local_count(serve, start, vllm, odd_tokenizer):
    proxy = await serve(start.shim(vllm), "--tokenizer", odd_tokenizer)
    assert (await local_state(proxy))["in_use"]
    reply = await proxy.post(SYSTEM_ONE, decision("zyxwv"))
    assert (
        reply.total
        == reply.json["usage"]["input_tokens"]
        == reply.json["_admission"]["shim_accounted_total"]
    )
    assert not (await local_state(proxy))["in_use"]


@pytest.fixture
def kserve(start):
    """What KServe 0.21 answers on the routes that the proxy reads; tests/real runs the package."""
    server = start.vllm()
    for path in "/health", "/tokenize", "/v1/messages/count_tokens":
        server.answer(path, {"detail": "Not Found"}, 404)
    server.answer("/v2/health/ready", {"ready": True})
    server.answer("/v1/models", {"models": ["smol"]})
    server.answer("/v2/models/smol/ready", {"name": "smol", "ready": True})
    server.answer(OPENAI_CHAT, {"usage": {"prompt_tokens": 32}})
    return server


async def test_kserve_needs_a_tokenizer_a_length_and_a_ready_model(serve, kserve):
    assert await (await serve(kserve, ready=False)).wait_not_ready("pass --tokenizer")
    assert await (await serve(kserve, *LOCAL, ready=False)).wait_not_ready("pass --max-model-len")
    proxy = await serve(kserve, *LOCAL, "--max-model-len", 100)
    kserve.answer("/v2/models/smol/ready", {"error": "not ready"}, 503)
    assert await proxy.wait_not_ready("'smol' is not ready")


async def test_an_unconfirmed_count_is_marked_and_given_a_margin(serve, kserve):
    proxy = await serve(kserve, *LOCAL, "--max-model-len", 100, "--default-max-tokens", 500)
    reply = await proxy.post(OPENAI_CHAT, chat())
    assert (reply.total, reply.headers["X-Admission-Exact"]) == (31, "false")
    assert reply.headers["X-Admission-Max-Tokens"] == str(100 - 31 - 8)

    async def admits(path, body):
        return (await proxy.post(f"/admission/check/openai{path}", body)).json["admit"]

    assert [await admits(COMPLETIONS, completion(words(size))) for size in (91, 92)] == [
        True,
        False,
    ]
    assert [await admits("/v1/embeddings", {"input": words(size)}) for size in (92, 93)] == [
        True,
        False,
    ]
    assert await admits(COMPLETIONS, completion([1] * 99))
    assert (await proxy.post(OPENAI_CHAT, chat([{"type": "image_url"}]))).code == "uncountable"
    assert await proxy.metric("admission_count_mismatches_total") == 0


async def test_kserve_gets_max_tokens_beside_the_field_that_it_drops(serve, kserve):
    proxy = await serve(kserve, *LOCAL, "--max-model-len", 100)
    assert (await proxy.post(OPENAI_CHAT, chat(max_completion_tokens=40))).headers[
        "X-Admission-Max-Tokens"
    ] == "40"
    assert kserve.received(OPENAI_CHAT)[0].json == chat(max_completion_tokens=40, max_tokens=40)


async def test_with_no_tokenize_a_bill_past_the_margin_closes_the_proxy(serve, kserve):
    proxy = await serve(kserve, *LOCAL, "--max-model-len", 100)
    kserve.answer(OPENAI_CHAT, {"usage": {"prompt_tokens": 31 + 9}})
    # A request in a form that is only estimated proves nothing about the tokenizer.
    await proxy.post(OPENAI_CHAT, chat(reasoning_effort="low"))
    kserve.answer("/openai/v1/embeddings", {"usage": {"prompt_tokens": 100}})
    assert (
        await proxy.post("/openai/v1/embeddings", {"input": "a", "padding": "max_length"})
    ).status == 200
    assert (await proxy.post(OPENAI_CHAT, chat())).outcome == (502, "count_mismatch")
    await proxy.wait_not_ready("--tokenizer does not match")
    assert (await proxy.post(OPENAI_CHAT, chat())).outcome == (503, "not_ready")


@pytest.mark.parametrize(("lowers", "refused"), [(True, True), (False, False), (None, True)])
async def test_kserves_lower_casing_is_learnt_from_a_bill_or_allowed_for(
    serve, kserve, lowers, refused
):
    cased, path = "google-bert/bert-base-cased", "/openai/v1/embeddings"

    async def embed(request):
        text = (await request.json())["input"]
        ids = tokenizer(cased, do_lower_case=lowers).encode(text, truncation=True, max_length=512)
        return web.json_response({"usage": {"prompt_tokens": len(ids)}})

    kserve.answer("/v1/embeddings", {}, 404)
    if lowers is not None:
        kserve.instead[path] = embed
    proxy = await serve(kserve, "--tokenizer", cased, "--max-model-len", 512)
    found = await proxy.verdict(path, {"input": "London Paris " * 209})
    assert (found["admit"], found["prompt_tokens"]) == (not refused, 838 if refused else 420)
    assert (await proxy.limits())["server"] == "kserve"


@pytest.mark.parametrize(
    ("path", "body"), [case[:2] for case in agents.RENDERED.values()], ids=agents.RENDERED
)
async def test_an_agents_history_is_counted_in_process(proxy, serve, vllm, path, body):
    expected = await (await serve(vllm)).verdict(path, body)
    assert await proxy.verdict(path, body) == expected
    vllm.seen.clear()
    assert await proxy.verdict(path, body) == expected
    assert [seen.target for seen in vllm.seen if seen.method == "POST"] == []


@pytest.mark.parametrize("content", [[], {}], ids=repr)
async def test_a_messages_turn_with_nothing_in_it_is_counted_by_the_server(proxy, vllm, content):
    turns = [{"role": "user", "content": one} for one in ("Hi", content)]
    vllm.seen.clear()
    await proxy.verdict("/v1/messages", {"messages": turns, "max_tokens": 1})
    assert vllm.received("/v1/messages/count_tokens")[-1].json["messages"] == turns


async def test_what_follows_the_billing_line_in_a_system_string_is_counted(proxy):
    forms = agents.claude_code_in_one_string(), agents.claude_code()
    as_string, as_blocks = [await proxy.verdict("/v1/messages", body) for body in forms]
    assert as_string == as_blocks


async def test_an_opening_that_is_too_long_for_tokenize_shows_an_overflow(serve, vllm):
    proxy = await serve(vllm)
    reply = await proxy.post("/v1/messages", chat("7" * 2_100_000, max_tokens=1))
    assert (reply.outcome, reply.longest) == ((422, "context_length_exceeded"), 131073)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("\x04" * 200_000, "uncountable"),  # SmolLM2 has no token for it
        ("\x04" * 100_000 + words(50_000), "context_length_exceeded"),
        ("\x04" * 140_000, None),
    ],
    ids=["too few tokens to tell", "enough in the opening", "within the limit"],
)
@pytest.mark.parametrize("path", [COMPLETIONS, SYSTEM_ONE])
async def test_the_text_that_is_tokenized_in_process_has_a_limit(
    serve, start, vllm, monkeypatch, path, text, code
):
    monkeypatch.setattr(bound, "_MOST_BYTES", 150_000, raising=False)
    proxy = await serve(start.shim(vllm), *LOCAL, "--cap", 10_000)
    found = await proxy.verdict(path, decision(text) if path == SYSTEM_ONE else completion(text))
    assert found["code"] == code
    assert (found["prompt_tokens"] or 0) < 50_000
