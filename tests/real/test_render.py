"""The proxy's counts against the prompts that vLLM 0.35 really builds (`make test-vllm`)."""

import shutil

import pytest
from hypothesis import assume, given, settings

from admission.counting.local import load_pretrained
from admission.testing.simulator import MODEL
from tests.support import agents, conversations
from tests.support.arbitrary import damaged_requests
from tests.support.faults import FAULTS
from tests.support.real import render_server
from tests.support.requests import CHAT, COMPLETIONS, DATA, RECORDED, chat, completion

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module", params=["probe template", "start token"])
def rendering(request, tmp_path_factory):
    """A vLLM whose template prints all that it is given, and the same tokenizer in a folder."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = load_pretrained(MODEL)
    tokenizer.add_bos_token = request.param == "start token"
    tokenizer.save_pretrained(folder)
    shutil.copy(DATA / "probe-template.jinja", folder / "chat_template.jinja")
    with render_server("--tokenizer", folder) as server:
        assert (
            server.post("/tokenize", {"prompt": "a"}).json["count"] == 1 + tokenizer.add_bos_token
        )
        server.tokenizer, server.start_tokens = folder, int(tokenizer.add_bos_token)
        yield server


@pytest.fixture(scope="module")
def proxies(shared, rendering):
    return shared.proxy(rendering), shared.proxy(rendering, "--tokenizer", rendering.tokenizer)


def verdict(proxy, path, body):
    reply = proxy.post(f"/admission/check{path}", body)
    assert reply.status == 200, reply.body
    return reply.json


def rendered_length(server, path, body):
    reply = server.post(f"{path}/render", body)
    if reply.status != 200:
        return None
    prompts = reply.json if isinstance(reply.json, list) else [reply.json]
    return sum(len(prompt["token_ids"]) for prompt in prompts)


@pytest.mark.parametrize("case", agents.RENDERED.values(), ids=agents.RENDERED)
def test_an_agents_history_passes_its_crosscheck(proxies, case):
    path, body, _ = case
    verdict(proxies[1], path, body)
    local = proxies[1].get("/admission/limits").json["counting"]["local"]
    assert ("messages" if path == MESSAGES else "chat") in local["used_for"]


@pytest.mark.parametrize(
    ("path", "bodies"),
    [
        (CHAT, conversations.chats),
        (RESPONSES, conversations.responses),
        (MESSAGES, conversations.messages),
    ],
    ids=["chat", "responses", "messages"],
)
def test_generated_conversations_count_as_they_render(rendering, proxies, path, bodies):
    @settings(max_examples=400)
    @given(bodies)
    def compare(body):
        length = rendered_length(rendering, path, body)
        assume(length)
        for proxy in proxies:
            found = verdict(proxy, path, body)
            assert (found["total_tokens"], found["exact"]) == (length, True), found

    compare()


@pytest.mark.parametrize("special", [{}, {"add_special_tokens": "no"}, {"add_special_tokens": 1}])
@pytest.mark.parametrize("prompt", ["Hi", ["a", " b\n"], ["12", 13], [[1.0, True]]])
def test_completions_count_as_they_render(rendering, proxies, prompt, special):
    body = completion(prompt, **special)
    counts = {verdict(proxy, COMPLETIONS, body)["total_tokens"] for proxy in proxies}
    assert counts == {rendered_length(rendering, COMPLETIONS, body)}


@pytest.mark.parametrize("name", FAULTS)
def test_the_requests_that_are_easy_to_get_wrong(rendering, proxies, name):
    path, body, _, outcome = FAULTS[name]
    for found in (verdict(proxy, path, body) for proxy in proxies):
        if isinstance(outcome, int):
            length = rendered_length(rendering, path, body)
            assert (found["total_tokens"], found["exact"]) == (length, True)
            assert length - outcome in (0, rendering.start_tokens)
        else:
            assert found["code"] == (outcome or "invalid_request")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, agents.codex()),
        (RESPONSES, agents.codex(history=False)),
        (MESSAGES, agents.claude_code_in_one_string()),
        *((path, body) for path, body, _ in agents.RENDERED.values()),
    ],
    ids=range(6),
)
def test_agents_requests_count_as_they_render(rendering, proxies, path, body):
    found = [verdict(proxy, path, body) for proxy in proxies]
    assert {(one["total_tokens"], one["exact"]) for one in found} == {
        (rendered_length(rendering, path, body), True)
    }


@pytest.mark.parametrize(("path", "body", "tokens"), agents.RENDERED.values(), ids=agents.RENDERED)
def test_the_recorded_sizes_of_agents_requests(rendering, path, body, tokens):
    assert rendered_length(rendering, path, body) == tokens


def test_a_custom_tool_is_counted_by_the_server_itself(rendering, proxies):
    """The proxy's copy has other words for it than vLLM, so /render is asked."""
    body = {"model": "smol", "input": "Hi", "tools": [{"type": "custom", "name": "patch"}]}
    for proxy in proxies:
        found = verdict(proxy, RESPONSES, body)
        assert (found["total_tokens"], found["exact"]) == (
            rendered_length(rendering, RESPONSES, body),
            True,
        )


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_arbitrary_json_is_never_a_5xx_and_never_miscounted(rendering, proxies, path):
    @settings(max_examples=300)
    @given(damaged_requests(path))
    def compare(body):
        length = rendered_length(rendering, path, body)
        for found in (verdict(proxy, path, body) for proxy in proxies):
            if length:
                assert found["code"] != "invalid_request", found
                assert not found["admit"] or found["total_tokens"] == length

    compare()


@pytest.fixture(scope="module")
def stock_proxy(shared, stock_vllm):
    return shared.proxy(stock_vllm)


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_the_recorded_cases(stock_proxy, case):
    assert verdict(stock_proxy, case["path"], case["body"])["total_tokens"] == case["prompt_tokens"]


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_what_is_too_long_for_vllm_to_count_is_an_overflow(stock_proxy, path):
    reply = stock_proxy.post(path, chat("7" * 140_000, max_tokens=1))
    assert reply.outcome == (422, "context_length_exceeded")
    assert (reply.longest, reply.headers["X-Admission-Exact"]) == (131073, "false")


def test_a_messages_overflow_has_its_true_size(stock_proxy):
    reply = stock_proxy.post(MESSAGES, chat("7" * 12_000, max_tokens=1))
    assert reply.message.startswith("prompt is too long: 12030 tokens > 8192 maximum")


def test_a_map_of_efforts_and_a_low_limit_on_tokenize(start):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    flags = ("--reasoning-effort-map", '{"minimal":"none"}', "--max-tokenize-tokens", 1000)
    with render_server("--chat-template", template, *flags) as server:
        remote, local = start.proxy(server), start.proxy(server, "--tokenizer", MODEL)
        minimal = {"model": "smol", "input": "hi", "reasoning": {"effort": "minimal"}}
        for proxy in remote, local:
            assert verdict(proxy, CHAT, chat("hi", reasoning_effort="minimal"))["total_tokens"] == 6
            assert verdict(proxy, RESPONSES, minimal)["total_tokens"] == 6
        long = completion("word " * 2000)
        assert "--max-tokenize-tokens" in verdict(remote, COMPLETIONS, long)["message"]
        assert verdict(local, COMPLETIONS, long)["total_tokens"] == 2001


def test_an_unknown_model_gets_vllms_own_404(stock_proxy):
    reply = stock_proxy.post(CHAT, chat(model="absent"))
    assert (reply.status, reply.json["error"]["type"]) == (404, "NotFoundError")
