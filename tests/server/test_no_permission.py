"""An admitted request reaches the server with no permission to cut."""

import pytest

from tests.standins.ollama import Ollama
from tests.standins.vllm import Scorer
from tests.support.requests import CHAT, COMPLETIONS, chat, completion

CUT = {"truncate_prompt_tokens": 200}
PAIR = {"query": "a", "documents": ["b"]}
HI = {"input": "Hi"}


@pytest.mark.parametrize(
    ("path", "plain", "switches", "in_their_place"),
    [
        (CHAT, chat(), CUT | {"truncation_side": "left"}, {}),
        (COMPLETIONS, completion(), {"truncate_prompt_tokens": -1}, {}),
        (f"{CHAT}/batch", {"messages": [chat()["messages"]]}, CUT, {}),
        ("/v1/responses", HI, {"truncation": "auto"}, {"truncation": "disabled"}),
        ("/v1/responses", HI, {"truncation": None}, {"truncation": "disabled"}),
    ],
)
async def test_on_a_model_that_generates(proxy, vllm, path, plain, switches, in_their_place):
    reply = await proxy.post(path, plain | switches)
    assert (reply.status, reply.headers["X-Admission-Rewrote"]) == (200, ",".join(switches))
    assert vllm.received(path)[-1].json == plain | in_their_place


@pytest.mark.parametrize(
    ("path", "plain", "switches", "in_their_place"),
    [
        ("/v1/embeddings", HI, CUT, {}),
        ("/invocations", HI, CUT, {}),
        ("/rerank", PAIR, CUT | {"max_tokens_per_query": 9, "max_tokens_per_doc": 9}, {}),
        ("/v2/embed", {"texts": ["a"]}, {}, {"truncate": "NONE"}),
        ("/v2/embed", {"texts": ["a"]}, {"truncate": "START"}, {"truncate": "NONE"}),
    ],
)
async def test_on_a_model_that_pools(serve, start, path, plain, switches, in_their_place):
    server = start.server(Scorer("paired"))
    reply = await (await serve(server)).post(path, plain | switches)
    assert reply.headers["X-Admission-Rewrote"] == ",".join(switches | in_their_place)
    assert (reply.status, server.received(path)[-1].json) == (200, plain | in_their_place)


@pytest.mark.parametrize("switches", [{}, {"truncate": False, "Truncate": True}])
@pytest.mark.parametrize(("path", "body"), [("/api/chat", chat()), ("/api/generate", completion())])
async def test_on_ollamas_own_routes(serve, start, path, body, switches):
    server, body = start.server(Ollama(512)), body | {"options": {"num_predict": 1}}
    reply = await (await serve(server)).post(path, body | switches)
    assert reply.headers["X-Admission-Rewrote"] == "truncate"
    assert server.received(path)[-1].json == body | {"truncate": False}


async def test_shadow_changes_nothing(serve, vllm):
    reply = await (await serve(vllm, "--shadow")).post(CHAT, chat(**CUT))
    assert vllm.received(CHAT)[-1].json == chat(**CUT)
    assert "X-Admission-Rewrote" not in reply.headers
