"""Text and images in a decision that the shim would never show the model."""

import pytest

from tests.support import decisions, images_shim, latest_shim
from tests.support.decisions import IMAGE, OTHER_IMAGE, check_is_refused
from tests.support.requests import COMPLETIONS, SYSTEM_ONE, decision


def each_of(name, *tables):
    cases = {key: case for table in tables for key, case in table.items()}
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


@pytest.fixture(scope="module")
def shims(shared, shared_vllm):
    return {
        "text": shared.shim(shared_vllm),
        "images": shared.shim(shared_vllm, images_shim),
        "latest": shared.shim(shared_vllm, latest_shim),
    }


@each_of("loss", decisions.ON_EVERY_SHIM, decisions.ON_A_TEXT_SHIM)
async def test_what_the_reference_shim_leaves_out_is_refused(serve, shims, vllm, loss):
    proxy = await serve(shims["text"])
    vllm.seen.clear()
    check_is_refused(await proxy.post(SYSTEM_ONE, loss.body, loss.headers), loss)
    assert not vllm.received(COMPLETIONS)
    assert shims["text"].post(SYSTEM_ONE, loss.body, loss.headers).status == 200


@each_of("loss", decisions.ON_A_SHIM_THAT_SEES, decisions.ON_A_SHIM_WITHOUT_ASSETS)
async def test_what_a_shim_that_sees_leaves_out_is_refused(serve, shims, loss):
    proxy = await serve(shims["images"])
    check_is_refused(await proxy.post(SYSTEM_ONE, loss.body, loss.headers), loss)


@each_of("body", decisions.WHOLE)
async def test_a_decision_that_loses_nothing_is_admitted(serve, shims, body):
    reply = await (await serve(shims["text"])).post(SYSTEM_ONE, body)
    assert reply.status == 200
    assert "X-Admission-Unread" not in reply.headers


@each_of("body", decisions.WHOLE_ON_A_SHIM_THAT_SEES)
async def test_images_that_are_shown_are_admitted(serve, shims, body):
    assert (await (await serve(shims["latest"])).post(SYSTEM_ONE, body)).status == 200


async def test_the_flag_admits_one_place_and_the_header_names_it(serve, shims):
    proxy = await serve(shims["text"], "--allow-unread", "questions")
    reply = await proxy.post(SYSTEM_ONE, decisions.ON_EVERY_SHIM["question"].body)
    assert (reply.status, reply.headers["X-Admission-Unread"]) == (200, "questions")
    assert (await proxy.post(SYSTEM_ONE, decision(context="More."))).status == 422


async def test_each_of_many_questions_is_looked_at(serve, shims):
    proxy = await serve(shims["text"])
    questions = {f"q{n}": {"type": "noul", "instructions": f"Is {n} odd?"} for n in range(120)}
    assert (await proxy.post(SYSTEM_ONE, {"state": "A", "questions": questions})).status == 200
    questions["q101"]["hint"] = "Count."
    reply = await proxy.post(SYSTEM_ONE, {"state": "A", "questions": questions})
    assert "`questions.q101.hint`" in reply.message


async def test_openais_route_is_rendered_through_the_shims_own_mapping(serve, shims):
    proxy = await serve(shims["latest"])
    question = {"type": "predicate", "instructions": "Late?", "name": "is late"}
    request = {"model": "smol", "input": "A record.", "questions": [question]}
    assert (await proxy.post("/v1/decisions", request)).status == 200
    question["notes"] = "Mind the date."
    reply = await proxy.post("/v1/decisions", request)
    assert reply.json["error"]["param"] == "questions[0].notes"


async def test_assets_are_bound_by_the_shims_code_and_counted(serve, shims):
    proxy = await serve(shims["latest"])
    bound = await proxy.post(SYSTEM_ONE, decision({"photo": "asset:door"}, assets={"door": IMAGE}))
    inline = await proxy.post(SYSTEM_ONE, decision({"photo": IMAGE}))
    assert bound.total == inline.total == bound.json["usage"]["input_tokens"]


async def test_an_asset_that_nothing_names_is_unread(serve, shims):
    request = decision({"photo": "asset:door"}, assets={"door": IMAGE, "roof": OTHER_IMAGE})
    reply = await (await serve(shims["latest"])).post(SYSTEM_ONE, request)
    assert reply.code == "truncation_refused"
    assert "`assets.roof" in reply.message


async def test_assets_that_the_shims_file_cannot_bind_get_the_true_reason(serve, shims, tmp_path):
    file = tmp_path / "shim.py"
    file.write_text(
        "from tests.support.latest_shim import *\n"
        "from tests.support.latest_shim import SELECTORS, Contract, extract_images, render_state\n"
        "def bind_assets(body):\n"
        "    import no_such_assets\n"
    )
    proxy = await serve(shims["latest"], "--shim", file)
    reply = await proxy.post(SYSTEM_ONE, decision(assets={"door": IMAGE}))
    assert reply.outcome == (422, "uncountable")
    assert "needs a file that is not beside shim.py" in reply.message
    assert (await proxy.post(SYSTEM_ONE, decision(assets={}))).status == 200
