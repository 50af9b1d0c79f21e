"""Fields of a conversation for which the proxy has no rule."""

import pytest

from tests.standins.llamacpp import LlamaCpp
from tests.support.requests import CHAT, chat
from tests.support.servers import words

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: chat(max_tokens=5),
    "/v1/responses": {"model": "smol", "input": "Hi", "max_output_tokens": 5},
    "/v1/messages": {"model": "smol", "messages": HI, "max_tokens": 5},
}


@pytest.fixture(scope="module")
def llama_cpp(shared):
    return shared.server(LlamaCpp(512))


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "value",
    [{"messages": HI}, {"n_predict": 9000}, {"a": [{"tools": []}]}, words(9000)],
    ids=["a prompt", "a limit", "deep inside", "prose"],
)
async def test_one_that_could_hold_a_prompt_or_a_limit_is_uncountable(
    serve, llama_cpp, path, value
):
    proxy = await serve(llama_cpp)
    reply = await proxy.post(path, BODIES[path] | {"extra_params": value})
    assert reply.outcome == (422, "uncountable")
    assert "extra_params" in reply.json["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
async def test_a_sampling_parameter_passes(serve, llama_cpp, path):
    unknown = {"top_q": 0.5, "samplers": ["top_k", "top_q"], "extra_params": {"dry_base": 1.75}}
    assert (await (await serve(llama_cpp)).post(path, BODIES[path] | unknown)).status == 200
