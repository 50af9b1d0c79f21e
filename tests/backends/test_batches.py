"""Many short texts to embed cost a few calls, and the headers stay honest."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from admission.counting.batches import most_tokens_in
from admission.testing.simulator import MODEL
from tests.standins.ollama import Ollama
from tests.standins.vllm import BERT, Scorer
from tests.support.servers import tokenizer, words

EMBEDDINGS = "/v1/embeddings"
SHORT = [f"text {number} " + words(number % 20) for number in range(300)]
COUNTING_ROUTES = {Scorer: "/tokenize", Ollama: "/api/embed"}


@pytest.fixture(params=COUNTING_ROUTES)
def server(request, start):
    return start.server(Scorer("apart") if request.param is Scorer else Ollama(256))


async def embed(proxy, server, texts):
    server.seen.clear()
    return await proxy.post(EMBEDDINGS, {"model": "smol", "input": texts})


async def test_short_texts_take_few_calls_and_are_marked_inexact(serve, server):
    proxy = await serve(server)
    reply = await embed(proxy, server, SHORT)
    assert len(server.received(COUNTING_ROUTES[type(server)])) <= 10
    assert [item["index"] for item in reply.json["data"]] == list(range(300))
    assert reply.headers["X-Admission-Exact"] == "false"
    usage = reply.json["usage"]["prompt_tokens"]
    assert int(reply.headers["X-Admission-Total-Tokens"]) == pytest.approx(usage, rel=0.2)
    assert not proxy.events("count_mismatch")


async def test_a_small_batch_is_exact(serve, server):
    reply = await embed(await serve(server), server, SHORT[:16])
    assert (reply.status, reply.headers["X-Admission-Exact"]) == (200, None)


async def test_one_long_text_among_them_is_refused_by_name(serve, server):
    reply = await embed(await serve(server), server, [*SHORT[:200], words(300), *SHORT[200:]])
    assert reply.code == "context_length_exceeded"
    assert "`input[200]`" in reply.message
    assert server.cuts == 0


@pytest.mark.parametrize("flag", ["--cap", "--max-model-len"])
async def test_the_proxys_own_limit_holds_for_a_dense_text_behind_longer_ones(serve, server, flag):
    sparse, dense = "understanding " * 10, "1,2;" * 15
    reply = await embed(await serve(server, flag, 40), server, [*[sparse] * 30, dense])
    assert (reply.code, "`input[30]`" in reply.message) == ("context_length_exceeded", True)


async def test_a_texts_share_of_ollamas_total_causes_no_refusal(serve, start):
    server = start.server(Ollama(256))
    sparse, dense = "understanding " * 200, "1,2;" * 50
    assert (await embed(await serve(server), server, [*[dense] * 30, sparse])).status == 200


@pytest.mark.parametrize("model", [MODEL, BERT])
@given(st.text() | st.just("\ufdfa" * 9) | st.just("한국어" * 9))
def test_no_text_passes_its_bound(model, text):
    assert len(tokenizer(model).encode(text)) <= most_tokens_in(text)
