"""Content that would be dropped, agents' requests, and refusals that a client can act on."""

import re

import pytest
from aiohttp import web

from tests.support import agents
from tests.support.faults import FAULTS, MESSAGES, RESPONSES, responses
from tests.support.requests import CHAT, COMPLETIONS, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import words
from tests.support.sweep import ALLOW_TOOLS

CUT = (422, "truncation_refused")
CUSTOM = {"type": "custom", "name": "patch"}


HI, HO = ({"type": "text", "text": text} for text in ("Hi", "Ho"))


def after(**message):
    return chat(messages=[{"role": "assistant", "content": "", **message}])


@pytest.mark.parametrize(
    ("path", "body", "part"),
    [
        (*FAULTS["sliced by characters"][:2], "truncation_side"),
        (*FAULTS["a document in a result"][:2], "messages[2].content[0].content[0].source.data"),
        (MESSAGES, chat([{"type": "image", "data": "AAAA"}, HI]), "messages[0].content[0].data"),
        (CHAT, after(refusal="No."), "messages[0].refusal"),
        (RESPONSES, responses([{"role": "assistant", "content": [HI, HO]}]), "input[0].content[1]"),
    ],
    ids=range(5),
)
async def test_content_that_the_server_would_drop_is_refused_by_name(serve, vllm, path, body, part):
    reply = await (await serve(vllm, *ALLOW_TOOLS)).post(path, body)
    assert (reply.outcome, f"`{part}`" in reply.message) == (CUT, True)
    assert not vllm.received(path)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        FAULTS["additional tools"][:2],
        (CHAT, after(function_call={"name": "f"})),
        (CHAT, chat(functions=[{"name": "f"}])),
        (f"{CHAT}/batch", {"messages": [chat()["messages"]], "tools": [agents.LS]}),
        (RESPONSES, responses(tools=[{"type": "namespace", "name": "n", "tools": [CUSTOM]}])),
    ],
    ids=range(5),
)
async def test_tools_that_the_server_would_drop_are_refused(proxy, path, body):
    verdict = await proxy.verdict(path, body)
    assert verdict["code"] == "truncation_refused"
    assert verdict["unread"] in (["tools"], ["tool_calls"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, agents.codex()),
        (MESSAGES, agents.claude_code()),
        (CHAT, agents.openai_agent()),
        FAULTS["a surrogate that is not printed"][:2],
        FAULTS["a harmless tokenize"][:2],
    ],
    ids=range(5),
)
async def test_what_agents_send_is_admitted(serve, vllm, path, body):
    proxy = await serve(vllm, *ALLOW_TOOLS)
    assert (await proxy.verdict(path, body)).items() >= {"admit": True, "exact": True}.items()


@pytest.mark.parametrize(
    ("version", "shown"), [("0.32.0", ["ls"]), ("0.35.0", ["ls", "tool_search"])]
)
async def test_a_tool_search_is_counted_where_the_release_shows_it(serve, vllm, version, shown):
    vllm.answer("/version", {"version": version})
    await (await serve(vllm)).verdict(*FAULTS["tool search"][:2])
    tools = vllm.counted()[-1].json["tools"]
    assert [tool["function"]["name"] for tool in tools] == shown


@pytest.mark.parametrize(
    ("version", "path", "body", "exact"),
    [
        ("0.16.0", COMPLETIONS, completion(), True),
        ("0.16.0", CHAT, chat(), False),
        ("0.20.0", CHAT, chat(), True),
        ("0.20.0", CHAT, chat(reasoning_effort="low"), False),
        ("0.20.0", RESPONSES, responses(), False),
        ("0.26.0", RESPONSES, responses(), False),
        ("0.26.0", RESPONSES, responses(tools=[agents.LS]), False),
        ("0.31.0", MESSAGES, chat(output_config={"effort": "low"}), False),
    ],
)
async def test_an_old_release_is_served_with_a_warning(serve, vllm, version, path, body, exact):
    vllm.answer("/version", {"version": version})
    proxy = await serve(vllm, *ALLOW_TOOLS)
    assert (await proxy.verdict(path, body)).items() >= {"admit": True, "exact": exact}.items()
    assert "older than 0.32" in proxy.events("ready")[0]["warnings"][0]


async def test_an_effort_is_left_for_a_tokenize_that_reads_it_to_map(serve, vllm):
    tokenize = vllm.json_route(vllm.tokenize)

    async def reading_effort(request):
        if (await request.json()).get("reasoning_effort") == 7:
            return web.json_response({"error": {"message": "reasoning_effort"}}, status=400)
        return await tokenize(request)

    vllm.instead["/tokenize"] = reading_effort
    await (await serve(vllm)).post(CHAT, chat(reasoning_effort="minimal"))
    assert vllm.counted()[-1].json == chat(reasoning_effort="minimal")


async def test_a_low_limit_on_tokenize_is_not_called_an_overflow(proxy, serve, vllm):
    roomy = await serve(vllm)
    stopped = "This model's maximum context length is 1000 tokens."
    vllm.answer("/tokenize", {"error": {"message": stopped}}, 400)
    reply = await roomy.post(COMPLETIONS, completion(words(2000)))
    assert (reply.code, "--max-tokenize-tokens" in reply.message) == ("uncountable", True)
    assert "context" not in reply.message
    assert (
        await proxy.post(COMPLETIONS, completion(words(2000)))
    ).code == "context_length_exceeded"


@pytest.mark.parametrize(("size", "most"), [(12000, 8192), (8192, 8191), (120_000, 8192)])
async def test_a_messages_overflow_opens_with_the_true_size(serve, vllm, size, most):
    proxy = await serve(vllm, "--cap", 9000)
    reply = await proxy.post(MESSAGES, chat(words(size - 30), max_tokens=1))
    assert reply.message.startswith(f"prompt is too long: {size} tokens > {most} maximum")
    # Past the context length only the proxy's copy can count it.
    assert (reply.longest, reply.headers["X-Admission-Exact"]) == (
        size,
        "false" if size > 8192 else None,
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, chat(max_tokens=9000)), (RESPONSES, responses("Hello", max_output_tokens=9000))],
)
async def test_agents_can_read_the_room_from_a_refusal(serve, vllm, path, body):
    message = (await (await serve(vllm, "--default-max-tokens", 5)).post(path, body)).message
    assert "max_tokens" in message
    assert re.search(r"available_tokens: (\d+)", message)[1] == str(8192 - 31)


async def test_an_error_names_the_field_that_the_client_sent(proxy, vllm):
    error = (await proxy.post(RESPONSES, responses([]))).json["error"]
    assert (error["param"], "messages" in error["message"]) == ("input", False)
    assert (await proxy.post(RESPONSES, responses([], instructions="Go."))).status == 200
    said = {"message": "Bad: ('body', 'messages', 0), `reasoning_effort`", "param": "messages.0"}
    vllm.answer("/tokenize", {"error": said}, 400)
    assert (await proxy.post(RESPONSES, responses())).json["error"] == {
        "message": "Bad: ('body', 'input', 0), `reasoning.effort`",
        "param": "input",
    }


async def test_cap_auto_leaves_only_the_servers_limits(serve, start):
    shim = start.shim(start.vllm(40000), prompt={"max_state_tokens": 32000})
    asked = {name: {"type": "noul", "instructions": f"{name} {words(17000)}"} for name in "xy"}
    many = {"state": "", "questions": asked}
    assert "--total-cap" in (await (await serve(shim)).verdict(SYSTEM_ONE, many))["message"]
    proxy = await serve(shim, "--cap", "auto")
    assert (await proxy.verdict(SYSTEM_ONE, many))["admit"]
    assert (await proxy.verdict(SYSTEM_ONE, decision(words(32001))))["limit"] == 32000
    assert (await proxy.verdict(COMPLETIONS, completion([1] * 39999)))["admit"]
    assert (await proxy.verdict(COMPLETIONS, completion([1] * 40000)))["limit"] == 40000
    assert (await proxy.limits())["limits"]["cap"]["value"] == "auto"


@pytest.mark.parametrize(
    ("fields", "billed", "flags", "outcome"),
    [
        ({"truncate_prompt_tokens": 100}, 30, (), (502, "count_mismatch")),
        ({"truncate_prompt_tokens": 100}, 30, ("--on-count-mismatch", "warn"), (200, None)),
        ({"truncate_prompt_tokens": 100}, 32, (), (200, None)),
        ({}, 30, (), (200, None)),
    ],
)
async def test_a_low_bill_is_withheld_where_a_cut_was_allowed(
    serve, vllm, fields, billed, flags, outcome
):
    proxy = await serve(vllm, *flags)
    vllm.answer(CHAT, {"choices": ["SECRET"], "usage": {"prompt_tokens": billed}})
    reply = await proxy.post(CHAT, chat(**fields))
    assert (reply.outcome, b"SECRET" in reply.body) == (outcome, outcome[0] == 200)
    assert await proxy.metric("admission_count_mismatches_total") == 1
