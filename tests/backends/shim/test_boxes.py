"""Box questions, whose prompts are recorded from the shim's own code."""

import pytest

from admission.backends.shim import boxes
from tests.support import latest_shim
from tests.support.decisions import IMAGE, LINK
from tests.support.requests import QUESTIONS, SYSTEM_ONE

BOX = {"type": "box", "instructions": "the handle"}
LARGE_IMAGE = IMAGE + "AAAA" * 200


def boxed(state=None, **questions):
    return {"state": state or {"photo": IMAGE}, "questions": questions or {"handle": BOX}}


@pytest.fixture
def shim_with(start, vllm):
    return lambda **box: start.shim(vllm, latest_shim, box=box)


@pytest.mark.parametrize(
    "questions",
    [{"a": BOX}, {"a": BOX, "b": BOX | {"instructions": "the lock"}}, {"a": BOX, **QUESTIONS}],
    ids=["one", "two", "mixed"],
)
async def test_box_questions_are_counted_as_billed(serve, shim_with, questions):
    reply = await (await serve(shim_with())).post(SYSTEM_ONE, boxed(**questions))
    assert reply.total == reply.json["usage"]["input_tokens"]
    assert "X-Admission-Exact" not in reply.headers


async def test_each_box_is_counted_with_the_image_that_it_names(serve, shim_with):
    front = BOX | {"instructions": "the handle in `front`"}
    back = BOX | {"instructions": "the handle in `back`"}
    request = boxed({"front": IMAGE, "back": LARGE_IMAGE}, front=front, back=back)
    reply = await (await serve(shim_with())).post(SYSTEM_ONE, request)
    assert reply.total == reply.json["usage"]["input_tokens"]


async def test_a_box_reads_no_text_of_the_state_and_one_image(serve, shim_with):
    proxy = await serve(shim_with())
    reply = await proxy.post(SYSTEM_ONE, boxed({"photo": IMAGE, "note": "It is brass."}))
    assert "never shows `state.note`" in reply.message
    reply = await proxy.post(SYSTEM_ONE, boxed({"front": IMAGE, "back": LARGE_IMAGE}))
    assert "never shows `state.back`" in reply.message
    with_a_reader = boxed({"photo": IMAGE, "note": "It is brass."}, a=BOX, **QUESTIONS)
    assert (await proxy.post(SYSTEM_ONE, with_a_reader)).status == 200


async def test_a_prompt_that_is_sent_only_for_a_box_that_was_found_may_be_missing(
    serve, shim_with, monkeypatch
):
    monkeypatch.setattr(boxes, "find_spec", lambda name: object())
    shim = shim_with(confidence="tightness")
    proxy = await serve(shim)
    found = await proxy.post(SYSTEM_ONE, boxed())
    shim.shim.v.reply = ""
    not_found = await proxy.post(SYSTEM_ONE, boxed())
    assert not_found.json["usage"]["input_tokens"] < found.json["usage"]["input_tokens"]
    assert found.total == found.json["usage"]["input_tokens"]
    assert found.headers["X-Admission-Exact"] == "false"


async def test_a_linked_image_is_given_the_shims_bound(serve, shim_with):
    request = {"state": "", "images": [LINK], "questions": {"a": BOX}}
    reply = await (await serve(shim_with())).post(SYSTEM_ONE, request)
    assert (reply.status, reply.headers["X-Admission-Exact"]) == (200, "false")
    assert reply.total > 2 * latest_shim.IMAGE_BOUND


async def test_a_box_over_the_cap_is_refused(serve, shim_with):
    reply = await (await serve(shim_with(), "--cap", 100)).post(
        SYSTEM_ONE, boxed({"photo": LARGE_IMAGE})
    )
    assert reply.outcome == (422, "context_length_exceeded")


@pytest.mark.parametrize(
    ("box", "reason"),
    [
        ({"mode": "hybrid"}, "`hybrid` chooses its prompts by the model's answers"),
        ({"mode": "edges", "scheme": "two_level"}, "`two_level` makes prompts from the model's"),
        ({"confidence": "tightness"}, "install Pillow"),
    ],
)
async def test_what_cannot_be_counted_gets_the_true_reason(
    serve, shim_with, monkeypatch, box, reason
):
    monkeypatch.setattr(boxes, "find_spec", lambda name: None)
    reply = await (await serve(shim_with(**box))).post(SYSTEM_ONE, boxed())
    assert reply.outcome == (422, "uncountable")
    assert reason in reply.message


async def test_a_box_with_no_image_gets_the_shims_own_reason(serve, shim_with):
    reply = await (await serve(shim_with())).post(SYSTEM_ONE, boxed({"note": "No picture."}))
    assert reply.outcome == (400, "invalid_request")
    assert "a box needs an image" in reply.message
