"""When a count is exact: by the server's own route, or by a copy that has been shown right."""

import pytest

from tests.standins.llamacpp import LlamaCpp
from tests.standins.others import Sglang
from tests.standins.vllm import Vllm
from tests.support.requests import CHAT, chat
from tests.support.servers import words

RESPONSES = "/v1/responses"
HI = {"model": "smol", "input": "Hi", "max_output_tokens": 5}
WITH_INSTRUCTIONS = HI | {"instructions": "Be brief."}


def is_exact(reply):
    assert reply.status == 200
    return "X-Admission-Exact" not in reply.headers


@pytest.fixture
def later_vllm(start):
    vllm = start.vllm(start=False)
    vllm.version = "0.99.0"
    return vllm.start()


async def test_on_a_release_that_was_shown_a_copy_is_exact_at_once(proxy):
    assert is_exact(await proxy.post(RESPONSES, HI))


async def test_on_another_the_usage_must_first_confirm_each_form(serve, later_vllm):
    proxy = await serve(later_vllm)
    bodies = HI, HI | {"input": "Other words"}, WITH_INSTRUCTIONS, WITH_INSTRUCTIONS
    replies = [await proxy.post(RESPONSES, body) for body in bodies]
    assert [is_exact(reply) for reply in replies] == [False, True, False, True]


async def test_a_plain_chat_is_the_servers_own_count_on_any_release(serve, later_vllm):
    assert is_exact(await (await serve(later_vllm)).post(CHAT, chat(temperature=0)))


async def test_a_form_whose_usage_once_differed_is_never_confirmed(serve, later_vllm):
    proxy = await serve(later_vllm)
    await proxy.post(RESPONSES, HI, {"X-Bill": "33"})
    assert not any([is_exact(await proxy.post(RESPONSES, HI)) for _ in range(3)])
    assert not proxy.events("count_mismatch")  # it lay in the range


async def test_a_wrong_exact_count_puts_its_api_in_doubt(proxy):
    assert is_exact(await proxy.post(RESPONSES, HI, {"X-Bill": "33"}))
    assert not is_exact(await proxy.post(RESPONSES, WITH_INSTRUCTIONS))


class Rendering(Vllm):
    """Its /render routes are on, and it has an item of which the proxy has never heard."""

    def posts(self):
        return super().posts() | {
            f"{CHAT}/render": lambda body: {"token_ids": self.chat_ids(body["messages"], body)},
            f"{RESPONSES}/render": lambda body: {"token_ids": self._ids(body)},
            RESPONSES: lambda body: super(Rendering, self)._respond(body | self._input(body)),
            "/detokenize": lambda body: {"prompt": self.tokenizer.decode(body["tokens"])},
        }

    def _input(self, body):
        return {"input": [{"role": "user", "content": item["text"]} for item in body["input"]]}

    def _ids(self, body):
        return self.chat_ids(self._input(body)["input"], {})


def novel(text):
    return HI | {"input": [{"type": "novelty", "text": text}]}


async def test_an_item_with_no_rule_is_uncountable(proxy):
    assert (await proxy.post(RESPONSES, novel("Hi"))).outcome == (422, "uncountable")


async def test_unless_the_server_renders_it(serve, start):
    vllm = start.server(Rendering(200))
    proxy = await serve(vllm)
    reply = await proxy.post(RESPONSES, novel(words(20)))
    assert is_exact(reply)
    assert reply.headers["X-Admission-Prompt-Tokens"] == str(reply.json["usage"]["input_tokens"])
    assert (await proxy.post(RESPONSES, novel(words(200)))).code == "context_length_exceeded"


async def test_a_server_without_the_routes_is_not_asked_for_them_again(proxy, vllm):
    await proxy.post(RESPONSES, HI)
    vllm.seen.clear()
    assert (await proxy.post(RESPONSES, WITH_INSTRUCTIONS)).status == 200
    assert not [seen for seen in vllm.seen if seen.path.endswith("/render")]


async def test_min_tokens_holds_up_a_filled_limit_on_responses(serve, vllm):
    proxy = await serve(vllm, "--default-max-tokens", 10)
    await proxy.post(RESPONSES, {"model": "smol", "input": "Hi", "min_tokens": 50})
    assert vllm.received(RESPONSES)[0].json["max_output_tokens"] == 50


class LaterLlamaCpp(LlamaCpp):
    def posts(self):
        routes = (f"{CHAT}/input_tokens", f"{RESPONSES}/input_tokens")
        counting = dict.fromkeys(routes, lambda body: {"input_tokens": len(self._ids(body))})
        helpers = dict.fromkeys((f"{CHAT}/control", "/v1/streams/lookup"), lambda body: {})
        return super().posts() | counting | helpers


@pytest.mark.parametrize(("path", "body"), [(CHAT, chat()), (RESPONSES, HI)])
async def test_llama_cpp_is_asked_on_its_own_routes_where_it_has_them(serve, start, path, body):
    server = start.server(LaterLlamaCpp(512))
    assert is_exact(await (await serve(server)).post(path, body))
    assert body in [seen.json for seen in server.received(f"{path}/input_tokens")]


@pytest.mark.parametrize("path", [f"{CHAT}/control", "/v1/streams/lookup"])
async def test_its_routes_that_steer_a_stream_are_open(serve, start, path):
    proxy = await serve(start.server(LaterLlamaCpp(512)))
    assert (await proxy.post(path, {"id": "a"})).status == 200


async def test_on_a_build_that_was_not_shown_its_responses_wait_for_the_usage(serve, start):
    server = start.server(LlamaCpp(512), start=False)
    server.build_info = "b9000-abc"
    proxy = await serve(server.start())
    assert [is_exact(await proxy.post(RESPONSES, HI)) for _ in range(2)] == [False, True]


async def test_a_limit_that_is_filled_for_sglang_fits_its_longest_request(serve, start):
    server = start.server(Sglang(512))
    proxy = await serve(server, "--default-max-tokens", 9000)
    reply = await proxy.post(CHAT, chat())
    sizes = (int(reply.headers[f"X-Admission-{name}-Tokens"]) for name in ("Prompt", "Max"))
    assert sum(sizes) == 510
