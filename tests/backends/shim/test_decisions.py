"""Decision requests in front of the reference shim, which cuts records over 300 tokens."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.requests import CHAT, COMPLETIONS, STATES, SYSTEM_ONE, chat, decision
from tests.support.servers import tokens, words


@pytest.fixture(scope="module")
def shim(shared, shared_vllm):
    return shared.shim(shared_vllm)


@pytest.fixture
async def proxy(serve, shim):
    """The cap, 32,000, is far above the shim's own limit."""
    return await serve(shim)


@pytest.mark.parametrize("questions", [1, 3])
@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
async def test_the_count_is_what_the_shim_bills(proxy, state, questions):
    reply = await proxy.post(SYSTEM_ONE, decision(state, questions))
    billed = reply.json["usage"]["input_tokens"]
    assert reply.json["_admission"] == {
        "max_prompt_tokens": reply.longest,
        "shim_accounted_total": billed,
    }
    assert reply.total == billed
    assert len(reply.json["answers"]) == questions


@pytest.mark.parametrize("state", [0, [], None])
async def test_a_falsy_state_is_not_an_empty_one(proxy, state):
    assert (await proxy.post(SYSTEM_ONE, decision(state))).total > (
        await proxy.post(SYSTEM_ONE, decision(""))
    ).total


async def test_a_cjk_object_is_counted_without_ascii_escapes(proxy):
    state = {"報告": "日本" * 60}
    assert tokens(ascii(state)) > 300
    assert (await proxy.post(SYSTEM_ONE, decision(state))).status == 200


def test_the_bare_shim_cuts_in_silence(shim, vllm):
    reply = shim.post(SYSTEM_ONE, decision(f"{words(200)} NEEDLE {words(200)}"))
    assert reply.status == 200
    assert "NEEDLE" not in vllm.received(COMPLETIONS)[0].json["prompt"]


@pytest.mark.parametrize(
    "path",
    [
        SYSTEM_ONE,
        "/v1/systemone/",
        "/v1/systemoneX",
        "/v1/systemone?x=1",
        "/v1/systemone#a",
        "//v1/systemone",
        "/v1/systemone/../../tokenize",
        "/v1/systemone/v1/completions",
        "/api/alpha/decisions",
        "/api/alpha/decisions/more",
        "http://proxy.invalid/v1/systemone",
    ],
)
async def test_every_spelling_that_the_shim_answers_is_judged(proxy, vllm, path):
    assert (await proxy.post(path, decision(words(301)))).outcome == (
        422,
        "context_length_exceeded",
    )
    assert not vllm.received(COMPLETIONS)
    assert "_admission" in (await proxy.post(path, decision())).json


_PIECES = ["a", " the", "7", "東", "🙂", " ", "\n", "=", "<|im_end|>", '"', "é"]


@settings(max_examples=60)
@given(
    edges=st.tuples(*[st.lists(st.sampled_from(_PIECES), max_size=12).map("".join)] * 2),
    beyond=st.sampled_from([-1, 0, 1]),
    questions=st.integers(1, 3),
)
@example(edges=("", ""), beyond=0, questions=1)
@example(edges=("", ""), beyond=1, questions=1)
async def test_a_record_is_refused_exactly_when_the_shim_would_cut_it(
    proxy, shim, vllm, edges, beyond, questions
):
    filler = 300 + beyond - tokens(f"{edges[0]} a{edges[1]}") + 1
    record = f"{edges[0]} {words(filler)}{edges[1]}"
    would_cut = shim.shim.truncate_state(record) != record
    vllm.seen.clear()
    reply = await proxy.post(SYSTEM_ONE, decision(record, questions))
    assert reply.status == (422 if would_cut else 200)
    prompts = [seen.json["prompt"] for seen in vllm.received(COMPLETIONS)]
    assert [record in prompt for prompt in prompts] == ([] if would_cut else [True] * questions)


async def test_the_refusal_keeps_the_keys_that_clients_read(serve, shim):
    request = decision(words(150), 3)
    fits = await (await serve(shim)).post(SYSTEM_ONE, request)
    reply = await (await serve(shim, "--cap", 100)).post(SYSTEM_ONE, request)
    assert reply.json == {
        "error": f"admission: {fits.longest} max-prompt / {fits.total} total tokens "
        "against the 100-token seat limit; refused, not trimmed",
        "max_prompt_tokens": fits.longest,
        "shim_accounted_total": fits.json["usage"]["input_tokens"],
        "cap": 100,
        "detail": {"error_type": "max_tokens_exceeded", "message": reply.message},
    }


async def test_the_cap_and_the_total_pass_exactly_at_their_value(serve, proxy, shim):
    one, three = [await proxy.post(SYSTEM_ONE, decision(words(50), n)) for n in (1, 3)]
    capped = await serve(shim, "--cap", one.longest + 100, "--total-cap", three.total)
    assert (await capped.post(SYSTEM_ONE, decision(words(50), 3))).status == 200
    assert (await capped.post(SYSTEM_ONE, decision(words(51), 3))).json["cap"] == three.total

    capped = await serve(shim, "--cap", one.longest)
    assert (await capped.post(SYSTEM_ONE, decision(words(50)))).status == 200
    assert (await capped.post(SYSTEM_ONE, decision(words(51)))).json["cap"] == one.longest


async def test_the_shims_limit_is_named_when_it_is_the_one_that_trips(proxy):
    for size in 301, 9000:
        assert (await proxy.post(SYSTEM_ONE, decision(words(size)))).json["cap"] == 300
    reply = await proxy.post(SYSTEM_ONE, decision(words(301)))
    assert reply.json["error"] == (
        f"admission: {reply.longest} max-prompt / {reply.total} total tokens; "
        "its state has 301 tokens, and the shim would cut all over 300; refused, not trimmed"
    )
    assert reply.message.startswith("For a state, the shim's maximum context length is 300 tokens")
    assert "prompt is too long" in reply.message
    assert "exceeds the context window" in reply.message


async def test_a_prompt_of_just_the_models_length_is_told_that_an_answer_needs_room(serve, start):
    proxy = await serve(start.shim(start.vllm(400), prompt={"max_state_tokens": 0}))
    around = (await proxy.post(SYSTEM_ONE, decision(words(1)))).longest - 1
    error = (await proxy.post(SYSTEM_ONE, decision(words(400 - around)))).json["error"]
    assert "400 tokens where 399 fit (the model length less one token of output)" in error
    assert "seat limit" not in error


async def test_the_record_is_tokenized_once_however_many_questions(serve, start, vllm):
    proxy = await serve(start.shim(vllm, prompt={"max_state_tokens": 8000}))
    questions = {f"q{n}": {"type": "noul", "instructions": f"Is {n} odd?"} for n in range(20)}
    request = {"state": f"OPENING {words(3000)}", "questions": questions}
    counted = (await proxy.post(f"/admission/check{SYSTEM_ONE}", request)).json["total_tokens"]
    assert sum(b"OPENING" in seen.body for seen in vllm.received("/tokenize")) == 1
    assert (await proxy.post(SYSTEM_ONE, request)).json["usage"]["input_tokens"] == counted


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"state": "x", "questions": {}}, 400, "invalid_request"),
        ({"state": "x", "questions": {"q": {"type": "essay"}}}, 422, "invalid_request"),
        ({"state": "x", "questions": {"q": "text"}}, 422, "invalid_request"),
        ({"state": "x", "questions": []}, 422, "invalid_request"),
        ({"questions": {"q": {"type": "noul"}}}, 422, "invalid_request"),
        (decision("\ud800"), 422, "invalid_request"),
        ([], 422, "invalid_request"),
        (b"{nope", 422, "invalid_request"),
        (b"", 422, "invalid_request"),
        ({"state": "x", "questions": {"q": {"type": "box"}}}, 422, "invalid_request"),
        (decision(assets={"a": "Lost words."}), 422, "truncation_refused"),
    ],
)
async def test_a_clients_mistake_is_a_4xx_in_the_shims_shape(proxy, body, status, code):
    reply = await proxy.post(SYSTEM_ONE, body)
    assert reply.outcome == (status, code)
    assert reply.json["detail"]["error_type"] == code
    assert reply.json["error"].startswith("admission: ")


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/v1/other"), ("POST", "/v1/decisions"), ("GET", "/health"), ("PUT", SYSTEM_ONE)],
)
async def test_no_other_body_reaches_the_shim_to_be_read_as_a_request(proxy, method, path):
    smuggled = b"POST /v1/systemone HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"
    assert (await proxy.send(method, path, smuggled)).outcome == (404, "not_found")


async def test_health_goes_to_the_shim_and_generation_to_its_vllm(proxy, vllm):
    assert "shim" in (await proxy.get("/health")).json
    assert (await proxy.post(CHAT, chat())).status == 200
    assert (await proxy.post("/tokenize", {"prompt": "a a"})).json["count"] == 2
    vllm.answer("/metrics", b"vllm:up 1")
    assert (await proxy.get("/upstream/metrics")).body == b"vllm:up 1"


async def test_the_old_scripts_variables_still_configure_it(serve, shim, tmp_path):
    (tmp_path / "shim.py").symlink_to(shim.module.__file__)
    (tmp_path / "serve_config.json").symlink_to(shim.flags[-1])
    env = {"ADMIT_CAP": "90", "ADMIT_UP": shim.url, "ADMIT_VLLM": shim.vllm_url}
    proxy = await serve(None, env={**env, "ADMIT_SHIM": str(tmp_path / "shim.py")})
    assert (await proxy.post(SYSTEM_ONE, decision(words(100)))).json["cap"] == 90
    assert not (tmp_path / "__pycache__").exists()


async def test_the_vllm_behind_a_shim_cannot_be_managed_through_it(serve, start, vllm):
    proxy = await serve(start.shim(vllm))
    assert (await proxy.post("/scale_elastic_ep", {})).status == 404
    assert not vllm.received("/scale_elastic_ep")


async def test_lifting_the_cap_is_not_advised_where_the_model_is_too_short_anyway(
    serve, start, vllm
):
    proxy = await serve(start.shim(vllm), "--cap", 500)
    messages = [
        (await proxy.post(SYSTEM_ONE, decision(words(size)))).message for size in (600, 9000)
    ]
    assert ["--cap auto" in message for message in messages] == [True, False]
