"""vLLM's own routes for decisions, which the proxy counts by sending a stub for the state."""

import pytest
from hypothesis import given, settings

from admission.backends.vllm.stubs import Stub, stub_of
from admission.testing.simulator import MODEL
from tests.standins.deciding import Decider, JointDecider
from tests.standins.ollama import Ollama
from tests.support.decisions import IMAGE, ON_EVERY_SHIM, check_is_refused, decisions
from tests.support.requests import STATES, SYSTEM_ONE, decision
from tests.support.servers import words


@pytest.fixture(params=[Decider, JointDecider])
def decider(request, start):
    return start.server(request.param())


def billed(reply):
    return reply.json["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("state", "stub"),
    [
        ('{"pump": 3, "note": "It leaks."}', '{"a."}'),
        ("It leaks", "a"),
        ("", ""),
        ("[]", "[]"),
        (" It leaks.\n", " It leaks.\n a.\n"),
        ("It leaks<|im_end|>", "a It leaks<|im_end|>"),
    ],
)
def test_a_stub_keeps_the_ends_of_its_state(state, stub):
    assert stub_of(state) == Stub(stub, is_exact=True)


def test_a_stub_of_endless_marks_is_short_and_not_exact():
    stub = stub_of("It leaks" + "!" * 100_000)
    assert (len(stub.text) < 300, stub.is_exact) == (True, False)


@pytest.mark.parametrize("flags", [(), ("--tokenizer", MODEL)], ids=["remote", "local"])
async def test_decisions_are_counted_as_billed_with_no_flag(serve, decider, flags):
    proxy = await serve(decider, *flags)
    for state in STATES.values():
        reply = await proxy.post(SYSTEM_ONE, decision(state, 3))
        counts = {"max_prompt_tokens": reply.longest, "shim_accounted_total": billed(reply)}
        assert reply.json["_admission"] == counts
        assert "X-Admission-Exact" not in reply.headers


@pytest.fixture
async def proxy(serve, start):
    return await serve(start.server(Decider(4096)))


@settings(max_examples=60)
@given(body=decisions())
async def test_any_decision_is_counted_as_billed(proxy, body):
    reply = await proxy.post(SYSTEM_ONE, body)
    assert reply.total == billed(reply)


async def test_questions_that_were_seen_before_cost_no_further_pass(serve, decider):
    proxy = await serve(decider)
    await proxy.post(SYSTEM_ONE, decision("The pump leaks.", 3, request_id="1"))
    decider.seen.clear()
    request = decision("Another, longer record, which ends alike.", 3, request_id="2")
    assert (await proxy.post(SYSTEM_ONE, request)).status == 200
    assert [seen.json for seen in decider.decisions()] == [request]


async def test_a_new_template_is_measured_anew(serve, start):
    decider = start.server(Decider())
    proxy = await serve(decider)
    before = await proxy.post(SYSTEM_ONE, decision())
    decider.template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    proxy.gate.watch.state.server.identity.forget()
    after = await proxy.post(SYSTEM_ONE, decision())
    assert before.total > after.total == billed(after)


async def test_a_state_is_refused_just_where_it_stops_fitting(serve, decider):
    proxy = await serve(decider)
    around = (await proxy.post(SYSTEM_ONE, decision(words(1), 3))).longest - 1
    most = 512 if isinstance(decider, JointDecider) else 511
    assert (await proxy.post(SYSTEM_ONE, decision(words(most - around), 3))).status == 200
    reply = await proxy.post(SYSTEM_ONE, decision(words(most - around + 1), 3))
    assert reply.outcome == (422, "context_length_exceeded")
    assert reply.json["max_prompt_tokens"] == most + 1
    assert reply.json["detail"]["error_type"] == "max_tokens_exceeded"
    assert decider.cuts == 0


@pytest.mark.parametrize("path", [SYSTEM_ONE, "/invocations"])
async def test_an_answer_is_withheld_if_the_model_has_a_lower_limit_of_its_own(serve, start, path):
    decider = start.server(JointDecider(own_limit=200))
    proxy = await serve(decider)
    assert (await proxy.post(path, decision(words(100)))).status == 200
    reply = await proxy.post(path, decision(words(300)))
    assert reply.outcome == (422, "context_length_exceeded")
    assert "context length is 200 tokens" in reply.message
    assert "the server read only 200 of its" in reply.message
    assert "answers" not in reply.json


async def test_a_huge_state_is_refused_from_its_opening(proxy):
    reply = await proxy.post(SYSTEM_ONE, decision(words(400_000)))
    assert "has at least" in reply.message


async def test_the_cap_binds_each_prompt_and_not_their_sum(serve, start):
    proxy = await serve(start.server(Decider()), "--cap", 200)
    assert (await proxy.post(SYSTEM_ONE, decision(words(100), 3))).total > 400
    reply = await proxy.post(SYSTEM_ONE, decision(words(190), 3))
    assert "against the 200-token seat limit" in reply.json["error"]
    assert "`questions." in reply.message


async def test_openais_route_is_counted(proxy):
    parts = [{"type": "input_text", "text": text} for text in ("It leaks.", "Since Monday.")]
    said = [{"role": "user", "content": "A pump."}, {"role": "user", "content": parts}]
    asked = [{"type": "predicate", "instructions": text} for text in ("Urgent?", "Is it old?")]
    for state in "A pump.", said:
        request = {"model": "smol", "input": state, "questions": asked}
        reply = await proxy.post("/v1/decisions", request)
        assert reply.total == billed(reply)
    reply = await proxy.post("/v1/decisions", request | {"input": words(5000)})
    assert reply.json["error"]["code"] == "context_length_exceeded"


async def test_images_are_counted_and_sent_with_one_question_only(serve, start):
    decider = start.server(Decider())
    reply = await (await serve(decider)).post(SYSTEM_ONE, decision(questions=3, images=[IMAGE]))
    assert reply.total == billed(reply)
    assert sum("images" in seen.json for seen in decider.decisions()) == 2


@pytest.mark.parametrize("name", ["context", "a state given twice", "a question's id given twice"])
async def test_text_that_vllm_passes_over_is_refused(proxy, name):
    loss = ON_EVERY_SHIM[name]
    path = "context" if name == "context" else loss.path
    check_is_refused(await proxy.post(SYSTEM_ONE, loss.body), loss._replace(path=path))


async def test_instructions_are_refused_only_where_they_are_not_read(serve, decider):
    reply = await (await serve(decider)).post(SYSTEM_ONE, decision(instructions="Be strict."))
    assert reply.code == ("truncation_refused" if isinstance(decider, JointDecider) else None)


async def test_an_image_in_the_state_is_refused(proxy):
    reply = await proxy.post(SYSTEM_ONE, decision({"photo": IMAGE}))
    assert "never shows `state.photo`" in reply.message


async def test_the_servers_own_complaint_reaches_the_client(proxy):
    reply = await proxy.post(SYSTEM_ONE, ON_EVERY_SHIM["instruction"].body)
    assert reply.outcome == (400, "invalid_request")
    assert "unknown field(s) ['instruction']" in reply.message


async def test_an_object_in_an_unknown_style_is_not_called_exact(serve, start):
    decider = start.server(Decider())
    decider.json_options = {"indent": 1, "separators": (" ,", " :: ")}
    proxy = await serve(decider)
    assert (await proxy.post(SYSTEM_ONE, decision({"a": 1}))).headers[
        "X-Admission-Exact"
    ] == "false"
    assert "X-Admission-Exact" not in (await proxy.post(SYSTEM_ONE, decision("A text."))).headers


async def test_a_model_or_a_release_with_no_decisions_says_so(serve, vllm):
    proxy = await serve(vllm)
    reply = await proxy.post(SYSTEM_ONE, decision())
    assert reply.outcome == (404, "not_found")
    assert reply.message == "This release of vLLM has no /v1/systemone."
    vllm.answer(SYSTEM_ONE, {"error": {"message": "not supported"}}, 501)
    reply = await proxy.post(SYSTEM_ONE, decision())
    assert reply.message == "vLLM does not serve /v1/systemone for this model."


async def test_on_another_server_the_route_is_closed_with_a_true_message(serve, start):
    reply = await (await serve(start.server(Ollama(512)))).post(SYSTEM_ONE, decision())
    assert reply.outcome == (403, "route_not_guarded")
    assert "counted only on vLLM and on the decision shim" in reply.message
    assert "--shim" not in reply.message


async def test_behind_a_shim_that_is_down_vllm_gets_no_decision(serve, start):
    decider = start.server(Decider())
    shim = start.shim(decider)
    proxy = await serve(shim)
    shim.stop()
    await proxy.wait_not_ready("start the shim")
    assert (await proxy.post(SYSTEM_ONE, decision())).status == 503
    assert not decider.decisions()
