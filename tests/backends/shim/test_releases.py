"""The shim's later releases, and what the proxy makes of a shim's bills."""

import pytest

from tests.support import images_shim, latest_shim
from tests.support.requests import CHAT, QUESTIONS, SYSTEM_ONE, chat, decision, form
from tests.support.servers import tokens, words

IMAGE = "data:image/png;base64," + "A" * 1000
LINK = "http://127.0.0.1:9/picture.png"


def openai_decision(text):
    return {
        "model": "smol",
        "input": text,
        "questions": [{"type": "predicate", "instructions": "OK?"}],
    }


def change_replies(shim, change):
    decide = shim.shim.decide
    shim.shim.decide = lambda body: change(decide(body))


def bill_more(reply):
    return {**reply, "usage": {"input_tokens": reply["usage"]["input_tokens"] + 5}}


@pytest.fixture(params=[images_shim, latest_shim], ids=["images", "latest"])
async def seeing(serve, request, shared, shared_vllm):
    return await serve(shared.shim(shared_vllm, request.param))


@pytest.mark.parametrize("questions", [1, 3])
@pytest.mark.parametrize("fields", [{"state": {"photo": IMAGE}}, {"images": [IMAGE, IMAGE[:500]]}])
async def test_inline_images_are_counted_as_billed(seeing, fields, questions):
    reply = await seeing.post(SYSTEM_ONE, decision(questions=questions) | fields)
    assert reply.total == reply.json["usage"]["input_tokens"]
    assert reply.total > (await seeing.post(SYSTEM_ONE, decision(questions=questions))).total + 60
    assert "X-Admission-Exact" not in reply.headers


async def test_a_linked_image_is_charged_at_the_bound_and_not_fetched(seeing):
    reply = await seeing.post(SYSTEM_ONE, decision(images=[LINK]))
    assert reply.status == 200
    assert reply.headers["X-Admission-Exact"] == "false"
    assert (
        reply.total == (await seeing.post(SYSTEM_ONE, decision())).total + latest_shim.IMAGE_BOUND
    )


async def test_multipart_is_parsed_by_the_shims_parser(seeing):
    reply = await seeing.post(SYSTEM_ONE, *form(decision()))
    assert reply.total == reply.json["usage"]["input_tokens"]
    assert reply.total > (await seeing.post(SYSTEM_ONE, decision())).total + 60


async def test_a_refusal_whose_numbers_seem_to_fit_says_why(serve, start):
    proxy = await serve(start.shim(start.vllm(700), latest_shim))
    error = (await proxy.post(SYSTEM_ONE, decision(words(560), images=[IMAGE[:40]]))).json["error"]
    assert "seat limit" not in error
    assert error.endswith(
        "102 of them set aside for images, over the shim's limit of 684; refused, not trimmed"
    )


async def test_too_many_images_are_refused_by_number(seeing):
    reply = await seeing.post(SYSTEM_ONE, decision(images=[IMAGE] * 3))
    assert reply.outcome == (422, "invalid_request")
    assert "3 images; the limit is 2" in reply.message


async def test_multipart_to_a_text_shim_names_the_cause(serve, start, vllm):
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert (
        "no multipart"
        in (await (await serve(start.shim(vllm))).post(SYSTEM_ONE, b"--b--", headers)).message
    )


_BARE = "the tokens of the longest prompt with no record"


@pytest.mark.parametrize(
    ("config", "images", "fits", "limit"),
    [
        ({"selector": "headtail"}, [], 300, 300),
        ({"state_cap": 120}, [], 120, 120),
        # Under v2 the 300 of max_state_tokens does not apply.
        ({"slack": 16}, [], _BARE, 700 - 16),
        ({"slack": 200}, [], _BARE, 700 - 200),
        ({"slack": 16}, [IMAGE], _BARE, 700 - 16),
    ],
)
async def test_the_latest_shims_rule_is_met_to_the_token(serve, start, config, images, fits, limit):
    shim = start.shim(start.vllm(700), latest_shim, **config)
    proxy = await serve(shim, "--shim-context-slack", config.get("slack", 16))
    if fits is _BARE:
        bare = max(tokens(shim.shim.contract.question_prompt("", q)[0]) for q in QUESTIONS.values())
        fits = limit - bare - len(images) * latest_shim.IMAGE_BOUND
    for size in fits - 1, fits, fits + 1:
        request = decision(words(size), 3, images=images)
        assert bool(shim.post(SYSTEM_ONE, request).json["effort_used"]) == (size > fits)
        verdict = (await proxy.post(f"/admission/check{SYSTEM_ONE}", request)).json
        assert (verdict["limit"], verdict["over"]) == ((limit, 1) if size > fits else (None, None))


async def test_openai_decisions_are_counted_and_refused_in_openais_shape(serve, start, vllm):
    proxy = await serve(start.shim(vllm, latest_shim, state_cap=100))
    reply = await proxy.post("/v1/decisions", openai_decision(words(100)))
    assert reply.total == reply.json["usage"]["input_tokens"]
    assert "_admission" not in reply.json
    reply = await proxy.post("/v1/decisions/", openai_decision(words(101)))
    assert (reply.status, reply.json["error"]["code"]) == (422, "context_length_exceeded")
    reply = await proxy.post("/v1/decisions", openai_decision("x") | {"model": "other"})
    assert reply.outcome == (400, "invalid_request")


async def test_a_cut_that_only_the_reply_shows_is_withheld(serve, start):
    shim = start.shim(start.vllm(700), latest_shim, slack=400)
    proxy = await serve(shim, "--on-count-mismatch", "warn")
    for path, body in (
        (SYSTEM_ONE, decision(words(400))),
        ("/v1/decisions", openai_decision(words(400))),
    ):
        assert (await proxy.post(f"/admission/check{path}", body)).json["admit"]
        reply = await proxy.post(path, body)
        assert reply.outcome == (422, "context_length_exceeded")
        assert "answers" not in reply.json


async def test_two_way_reading_is_told_from_a_cut(serve, start, vllm):
    shim = start.shim(vllm, latest_shim)
    proxy = await serve(shim)
    contract, lost = shim.shim.contract, [0]
    whole = sum(tokens(contract.question_prompt("A record.", q)[0]) for q in QUESTIONS.values())
    change_replies(
        shim, lambda r: {"usage": r["usage"] | {"processed_input_tokens": whole - lost[0]}}
    )
    assert (await proxy.post(SYSTEM_ONE, decision(questions=3))).status == 200
    lost[0] = 3
    assert (await proxy.post(SYSTEM_ONE, decision(questions=3))).status == 422


async def test_an_answer_billed_otherwise_is_withheld_with_both_numbers(serve, start, vllm):
    shim = start.shim(vllm)
    proxy = await serve(shim)
    change_replies(shim, bill_more)
    reply = await proxy.post(SYSTEM_ONE, decision())
    assert reply.outcome == (502, "count_mismatch")
    assert (
        f"reported {reply.total + 5} tokens for a request counted at {reply.total}" in reply.message
    )
    assert await proxy.metric("admission_count_mismatches_total", route=SYSTEM_ONE) == 1


async def test_warn_serves_a_shim_that_bills_in_another_way(serve, start, vllm):
    shim = start.shim(vllm)
    change_replies(shim, bill_more)
    await (await serve(shim, ready=False)).wait_not_ready("--on-count-mismatch warn")
    proxy = await serve(shim, "--on-count-mismatch", "warn")
    assert (await proxy.post(SYSTEM_ONE, decision())).status == 200
    assert len(proxy.events("count_mismatch")) == 1


async def test_a_reply_with_no_usage_is_not_checked(serve, start, vllm):
    shim = start.shim(vllm)
    change_replies(shim, lambda reply: {"answers": reply["answers"]})
    assert (await (await serve(shim)).post(SYSTEM_ONE, decision())).status == 200


async def test_a_200_that_is_no_answer_is_a_502(serve, start, vllm):
    shim = start.shim(vllm)
    proxy = await serve(shim)
    change_replies(shim, lambda reply: "garbage")
    assert (await proxy.post(SYSTEM_ONE, decision())).outcome == (502, "upstream_unreachable")


@pytest.mark.parametrize(
    ("running", "named"),
    [({"system": "Choose."}, "test decision"), ({"state_compact": False}, "state_compact")],
)
async def test_a_config_that_differs_keeps_the_proxy_from_being_ready(
    serve, start, vllm, running, named
):
    shim = start.shim(vllm, prompt=running)
    proxy = await serve(shim, "--shim-config", start.shim(vllm).flags[-1], ready=False)
    assert "--shim-config" in await proxy.wait_not_ready(named)
    assert (await proxy.post(SYSTEM_ONE, decision())).outcome == (503, "not_ready")


async def test_the_file_of_another_release_is_noticed(serve, start, vllm):
    shim = start.shim(vllm, latest_shim)
    assert await (await serve(shim, "--shim", images_shim.__file__, ready=False)).wait_not_ready(
        "release"
    )


async def test_a_shim_is_recognised_without_the_flag_even_when_unhealthy(serve, start):
    shim = start.shim(start.vllm(start=False))
    assert shim.get("/health").status == 503
    shim.flags = ["--upstream", shim.url]
    proxy = await serve(shim, ready=False)
    await proxy.wait_not_ready("pass --shim")
    for path, body in (SYSTEM_ONE, decision()), (CHAT, chat()), ("/anything", {}):
        assert (await proxy.post(path, body)).outcome == (503, "not_ready")


async def test_the_model_name_comes_from_the_shim_and_not_the_proxys_environment(
    serve, start, vllm
):
    proxy = await serve(start.shim(vllm), env={"SHIM_MODEL": "other"})
    assert (await proxy.post(SYSTEM_ONE, decision())).status == 200
