"""No text is dropped in silence."""

import asyncio
import json

import pytest

from admission.core import facts
from admission.server.reload import reload
from admission.testing.simulator import MODEL
from tests.standins.llamacpp import LlamaCpp
from tests.standins.ollama import Ollama, prints_everything
from tests.standins.others import Generic, KServe, Sglang
from tests.standins.vllm import Scorer, Vllm
from tests.support import agents
from tests.support.inprocess import run, soon
from tests.support.proxy import Endpoint
from tests.support.requests import CHAT, chat
from tests.support.sweep import ALLOW_ALL, ALLOW_TOOLS, sweep
from tests.support.unread import JINJA, ON_LLAMA_CPP, ON_VLLM, check_verdict, said, talk

ASK = said("user", "Well?")
DOCUMENTS = talk(ASK, documents=[{"text": "SECRET"}])


def renderings(server):
    return [seen for seen in server.seen if b"zq0qz" in seen.body]


def gpt_oss(start):
    server = start.vllm(start=False)
    server.tokenizer = server.tokenizer.__class__.from_pretrained(MODEL)
    server.tokenizer.add_tokens(["<|channel|>", "<|constrain|>"])
    return server.start()


def knows_three_roles(messages, tools):
    known = [one for one in messages if one["role"] in ("system", "user", "assistant")]
    return prints_everything(known, None)


@pytest.mark.parametrize("local", [(), ("--tokenizer", MODEL)], ids=["remote", "local"])
@pytest.mark.parametrize("case", ON_VLLM.values(), ids=ON_VLLM)
async def test_what_vllm_drops(serve, start, case, local):
    template, path, body, expected = case
    proxy = await serve(start.server(Vllm(8192, JINJA[template])), *local)
    check_verdict(await proxy.verdict(path, body), expected)


@pytest.mark.parametrize("case", ON_LLAMA_CPP.values(), ids=ON_LLAMA_CPP)
async def test_what_llama_cpp_drops(serve, start, case):
    template, path, body, expected = case
    proxy = await serve(start.server(LlamaCpp(8192, template=JINJA[template])))
    check_verdict(await proxy.verdict(path, body), expected)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: Vllm(8192), CHAT),
        (lambda: Vllm(8192, JINJA["first part"]), CHAT),
        (lambda: Sglang(8192), CHAT),
        (lambda: LlamaCpp(8192, template=JINJA["two roles"]), CHAT),
        (lambda: LlamaCpp(8192), "/v1/completions"),
        (lambda: Ollama(8192, knows_three_roles), "/api/chat"),
    ],
    ids=range(6),
)
async def test_each_text_is_read_or_refused_or_no_loss(serve, start, make, path):
    server = start.server(make())
    proxies = [Endpoint((await serve(server, *flags)).url) for flags in ((), ALLOW_ALL)]
    outcomes = await asyncio.to_thread(sweep, server, *proxies, path, range(12))
    assert outcomes["read"] and outcomes["refused"]


async def test_a_shape_costs_one_small_call_and_then_none(serve, vllm):
    def history(text, called):
        body = agents.openai_agent([text * 1000]) | {"seed": len(text), "user": text}
        return json.dumps(body).replace("call_0", called).encode()

    proxy = await serve(vllm, *ALLOW_TOOLS)
    for text, called in ("a ", "call_1"), ("Other. ", "call_2"):
        assert (await proxy.post(CHAT, history(text, called))).status == 200
    (asked,) = renderings(vllm)
    assert (asked.path, len(asked.body) < 1000, len(vllm.received(CHAT))) == ("/tokenize", True, 2)


async def test_what_was_found_goes_with_the_model(serve, start):
    ollama, body = start.server(Ollama(512)), talk(said("developer"), ASK)
    proxy = await serve(ollama)
    assert (await proxy.post(CHAT, body)).status == 200
    ollama.template, ollama.digest = knows_three_roles, "another"
    assert (await proxy.post(CHAT, body)).code == "truncation_refused"


NO_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
TOLD = talk(said("system", "Be brief."), ASK)


@pytest.mark.parametrize("local", [(), ("--tokenizer", MODEL)], ids=["remote", "local"])
async def test_a_template_that_changes_with_no_outage_is_noticed(serve, start, monkeypatch, local):
    async def is_refused():
        return (await proxy.verdict(CHAT, TOLD))["code"] == "truncation_refused"

    monkeypatch.setattr(facts, "LIFETIME_SECONDS", 0.5)
    server = start.vllm()
    proxy = await serve(server, *local)
    assert not await is_refused()
    server.template = NO_SYSTEM
    await soon(is_refused, patience=10)
    assert not proxy.events("not_ready")


@pytest.mark.parametrize("local", [(), ("--tokenizer", MODEL)], ids=["remote", "local"])
async def test_a_reload_has_the_template_measured_again_at_once(serve, start, local):
    server = start.vllm()
    proxy = await serve(server, *local)
    await proxy.stop_watching()
    assert (await proxy.post(CHAT, TOLD)).status == 200
    server.template = NO_SYSTEM
    reload(proxy.app, lambda: proxy.app.settings)
    assert (await proxy.post(CHAT, TOLD)).code == "truncation_refused"


async def test_a_refusal_says_what_to_do_and_the_flag_admits_it(serve, vllm):
    refused = await (await serve(vllm)).post(CHAT, DOCUMENTS)
    assert (refused.status, refused.json["error"]["param"]) == (422, "documents[0]")
    assert refused.message.endswith("--allow-unread documents.")
    proxy = await serve(vllm, env={"ADMIT_ALLOW_UNREAD": "images, documents"})
    assert (await proxy.post(CHAT, DOCUMENTS)).headers["X-Admission-Unread"] == "documents"
    assert run("--allow-unread", "documnets").returncode == 2


async def test_unread_places_are_in_the_header_the_log_a_metric_and_the_report(
    serve, vllm, tmp_path
):
    proxy = await serve(vllm, *ALLOW_TOOLS, "--ledger", ledger := tmp_path / "run.jsonl")
    assert "X-Admission-Unread" not in (await proxy.post(CHAT, chat())).headers
    reply = await proxy.post(CHAT, agents.openai_agent())
    assert reply.headers["X-Admission-Unread"] == "name,tool_calls,tools"
    await soon(lambda: len(proxy.events("request")) == 2)
    assert proxy.events("request")[1]["unread"] == ["name", "tool_calls", "tools"]
    assert await proxy.metric("admission_unread_total", place="tools") == 1
    found = json.loads((await asyncio.to_thread(run, "report", ledger, "--json")).stdout)
    assert (found["ok"], found["unread"]) == (True, {"name": 1, "tool_calls": 1, "tools": 1})


def test_check_names_them(vllm):
    rows = json.dumps(DOCUMENTS).encode()
    done = run("check", "-", "--json", "--upstream", vllm.url, stdin=rows)
    assert (done.returncode, json.loads(done.stdout)["unread"]) == (1, ["documents"])


def test_check_refuses_a_row_whose_tools_are_unread_and_names_them(vllm):
    row = json.dumps(agents.openai_agent(results=())).encode()
    done = run("check", "-", "--upstream", vllm.url, stdin=row)
    assert done.returncode == 1
    assert "line 1: truncation_refused: This model or server never shows `tools[0]" in done.stdout


def test_a_run_whose_tools_are_unread_is_not_whole(vllm):
    body = json.dumps(agents.openai_agent(results=()) | {"tool_choice": "required"})
    done = run("run", *vllm.flags, "--", "curl", "-so", "/dev/null", "{url}" + CHAT, "-d", body)
    assert (done.returncode, "truncation_refused" in done.stdout) == (1, True)
    assert not vllm.received(CHAT)


async def test_a_refusal_names_every_place_that_the_flag_needs(proxy):
    refused = await proxy.post(CHAT, agents.openai_agent())
    assert refused.message.endswith("--allow-unread tool_calls,tools.")


@pytest.mark.parametrize("spell", [str, json.dumps, repr])
async def test_a_description_is_found_in_a_message_however_it_was_pasted(proxy, spell):
    description = 'The "größe",\nin metres.'
    schema = {"name": "a", "schema": {"type": "integer", "description": description}}
    wanted = {"type": "json_schema", "json_schema": schema}
    assert (await proxy.post(CHAT, chat(spell(description), response_format=wanted))).status == 200
    assert (await proxy.post(CHAT, chat("The size?", response_format=wanted))).status == 422


async def test_a_keyword_is_told_from_a_property_of_the_same_name(proxy):
    async def admits(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return (await proxy.verdict(CHAT, chat(response_format=wanted)))["admit"]

    assert await admits({"default": {"description": "Sample data."}})
    assert await admits({"properties": {"description": {"type": "string"}}})
    assert not await admits({"properties": {"default": {"description": "Written for the model."}}})


async def test_a_deferred_tool_may_go_unread(proxy):
    tool = {"name": "later", "description": "Not yet.", "input_schema": {}, "defer_loading": True}
    assert (await proxy.verdict("/v1/messages", chat(tools=[tool], max_tokens=1)))["admit"]


async def test_a_batch_names_the_conversation(proxy):
    batch = talk([ASK], [ASK], [ASK | {"images": ["AAAA"]}])
    assert "`messages[2][0].images[0]`" in (await proxy.post(f"{CHAT}/batch", batch)).message


async def test_reasoning_inside_a_past_answer_is_named(serve, start):
    strips = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    proxy = await serve(start.server(LlamaCpp(512, template=strips)))
    body = talk(ASK, said("assistant", "<think>Hm.</think>So."), said("user", "And?"))
    assert (await proxy.verdict(CHAT, body))["unread"] == ["reasoning"]


async def test_an_instruction_that_a_reranker_ignores_is_refused(serve, start):
    proxy = await serve(start.server(Scorer("paired")))
    body = {"query": "a", "documents": ["b", "c"], "instruction": "Weigh it."}
    assert "`instruction`" in (await proxy.post("/rerank", body)).message


async def test_a_skeleton_that_the_server_rejects_lets_nothing_through(serve, start):
    picky = "{{ raise_exception('no') if 'zq' in messages[0].content else messages[0].content }}"
    vllm = start.server(Vllm(512, picky))
    reply = await (await serve(vllm)).post(CHAT, chat())
    assert (reply.code, vllm.received(CHAT)) == ("uncountable", [])


def test_doctor_says_what_is_unread_or_that_it_cannot_tell(start, vllm):
    unread = (
        "the model never sees: documents, tools, past tool calls, descriptions in a schema, "
        "names, past reasoning\n"
    )
    assert unread in run("doctor", *vllm.flags).stdout
    assert "offers no way to find out" in run("doctor", *gpt_oss(start).flags).stdout


@pytest.mark.parametrize(("make", "path"), [(Generic, CHAT), (KServe, f"/openai{CHAT}")])
async def test_where_the_server_shows_no_prompt_the_tokenizers_template_decides(
    serve, start, make, path
):
    proxy = await serve(start.server(make(8192)))
    assert (await proxy.post(path, agents.openai_agent())).code == "truncation_refused"


async def test_an_image_on_messages_is_counted_without_the_route_that_poisons_a_cache(proxy, vllm):
    source = {"type": "base64", "media_type": "image/png", "data": "A" * 160}
    vllm.seen.clear()
    found = await proxy.verdict("/v1/messages", chat([{"type": "image", "source": source}]))
    assert (found["admit"], found["prompt_tokens"] > 40, found["unread"]) == (True, True, [])
    assert not vllm.received("/v1/messages/count_tokens")


async def test_a_full_queue_is_an_overload(proxy, vllm):
    vllm.answer("/v1/messages/count_tokens", {"error": {"message": "full"}}, 503)
    assert (await proxy.post("/v1/messages", chat())).outcome == (503, "overloaded")


async def test_gpt_oss_is_known_by_its_tokenizer(serve, start):
    proxy = await serve(gpt_oss(start))
    found = await proxy.verdict("/v1/responses", agents.codex(history=False))
    assert "a server-side tool" in found["message"]
