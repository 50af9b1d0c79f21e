"""The first chat of each form is counted both ways, and the form is trusted if the two agree."""

import pytest
from aiohttp import web

from admission.counting.forms import form_of, is_plain
from admission.counting.prompts import Chat
from admission.counting.samples import TEXTS
from admission.testing.simulator import MODEL
from tests.standins.vllm import Vllm
from tests.support import agents
from tests.support.inprocess import run, soon
from tests.support.requests import CHAT, CHAT_OVERHEAD, chat
from tests.support.servers import tokenizer, words
from tests.support.unread import JINJA, said, talk

LOCAL = ("--tokenizer", MODEL)
ASK, REPLY, TOLD = said("user", "Well?"), said("assistant", "So."), said("system", "Be brief.")
PART = {"type": "text", "text": "Well?"}


def form(*messages, **fields):
    return form_of(Chat({"messages": list(messages), **fields}))


def calling(arguments):
    return REPLY | {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def test_a_history_keeps_its_form_as_it_grows_and_whatever_it_says():
    short, long = (agents.openai_agent(results) for results in (["a", "b"], ["Other"] * 9))
    assert form_of(Chat(short)) == form_of(Chat(long))


def test_whatever_a_server_may_act_on_makes_another_form():
    forms = [
        form(ASK),
        form(TOLD, ASK, REPLY, ASK),
        form(ASK, REPLY, TOLD, ASK),
        form(ASK | {"name": "Ada"}),
        form(ASK | {"name": None}),
        *(form(said("user", content)) for content in ("", " Well?", [PART], [PART, PART])),
        form(said("user", "x-anthropic-billing-header: 1")),
        *(form(ASK, calling(arguments)) for arguments in ("", "{}", "[]")),
        *(form(ASK, reasoning_effort=effort) for effort in ("low", "high")),
        *(form(ASK, chat_template_kwargs={"on": value}) for value in (True, False, "auto", "a", 1)),
        *(form(ASK, tools=[{"input_schema": schema}]) for schema in ({"a": 1}, {"type": "object"})),
    ]
    assert len(set(forms)) == len(forms)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"messages": [TOLD, ASK, REPLY | {"annotations": [], "audio": None}]}, True),
        ({"messages": [ASK], "add_generation_prompt": True, "add_special_tokens": True}, True),
        ({"messages": [ASK], "add_generation_prompt": False}, False),
        ({"messages": [ASK], "reasoning_effort": "low"}, False),
        ({"messages": [ASK | {"name": "Ada"}]}, False),
        ({"messages": [said("developer"), ASK]}, False),
        ({"messages": [said("user", [PART])]}, False),
    ],
)
def test_only_roles_and_texts_are_plain(request_, expected):
    assert is_plain(Chat(request_)) is expected


async def test_a_crosscheck_is_one_small_call_however_long_the_chat(serve, vllm):
    proxy = await serve(vllm, *LOCAL)
    vllm.seen.clear()
    for size in 8000, 7000:
        assert (await proxy.verdict(CHAT, chat(words(size))))[
            "total_tokens"
        ] == size + CHAT_OVERHEAD
    (crosscheck,) = [seen for seen in vllm.counted() if b"zq0qz" not in seen.body]
    assert len(crosscheck.body) < 500
    assert "chat" in (await proxy.limits())["counting"]["local"]["used_for"]


async def test_only_the_form_that_differs_goes_to_the_server(serve, start):
    own = tokenizer(MODEL).chat_template
    server = start.server(Vllm(8192, "{% if messages[0].name %}Named: {% endif %}" + own))
    remote, local = await serve(server), await serve(server, *LOCAL)
    for body, calls in (talk(ASK), 0), (talk(ASK | {"name": "Ada"}), 1):
        expected = await remote.verdict(CHAT, body)
        assert await local.verdict(CHAT, body) == expected
        server.seen.clear()
        assert await local.verdict(CHAT, body) == expected
        assert len(server.counted()) == calls


async def test_a_template_that_takes_parts_is_found_by_its_crosscheck(serve, start, tmp_path):
    tokenizer(MODEL).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(JINJA["first part"])
    server = start.server(Vllm(8192, JINJA["first part"]))
    proxy = await serve(server, "--tokenizer", tmp_path)
    expected = await (await serve(server)).verdict(CHAT, talk(ASK))
    assert await proxy.verdict(CHAT, talk(ASK)) == expected
    server.seen.clear()
    assert (await proxy.verdict(CHAT, talk(ASK)), server.counted()) == (expected, [])


async def test_one_clients_mistake_does_not_end_the_trust_in_a_form(serve, vllm):
    proxy = await serve(vllm, *LOCAL)
    assert (await proxy.post(CHAT, chat(model="absent"))).status == 404
    await proxy.verdict(CHAT, chat())
    assert "chat" in (await proxy.limits())["counting"]["local"]["used_for"]


async def test_a_model_with_other_weights_is_never_counted_locally(serve, vllm):
    cards = [{"id": "first", "root": MODEL}, {"id": "smol", "root": "other/weights"}]
    vllm.answer("/v1/models", {"data": [card | {"max_model_len": 8192} for card in cards]})
    vllm.instead["/tokenize"] = vllm.json_route(vllm.tokenize)
    vllm.model = "first"
    try:
        proxy = await serve(vllm, *LOCAL)
    finally:
        vllm.model = "smol"
    for _ in range(2):
        vllm.seen.clear()
        assert (await proxy.verdict("/v1/completions", {"model": "smol", "prompt": "a"}))["admit"]
        assert len(vllm.counted()) == 1


def test_doctor_says_when_chats_go_to_the_server(start):
    server = start.server(Vllm(8192, JINJA["two roles"]))
    assert "/tokenize will count the chats" in run("doctor", *server.flags, *LOCAL).stdout


async def test_a_comparison_that_the_server_refused_is_no_disagreement(serve, start):
    async def local():
        return (await proxy.limits())["counting"]["local"]

    async def refuse_special_texts(request):
        if (await request.json()).get("prompt") == TEXTS[1]:
            return web.json_response({"error": {"message": "No such model."}}, status=404)
        return await server.handle(request)

    async def is_in_use():
        return (await local())["in_use"]

    server = start.vllm()
    server.instead["/tokenize"] = refuse_special_texts
    proxy = await serve(server, "--tokenizer", MODEL)
    assert ((await local())["in_use"], (await local())["disagreement"]) == (False, None)
    server.instead.clear()
    proxy.gate.watch.forget()
    await soon(is_in_use)
