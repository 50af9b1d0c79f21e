"""Rerank, score, /v2/embed and /invocations, in front of simulated pooling models of length 256."""

import pytest

from admission.testing.simulator import MODEL
from tests.standins.vllm import BERT, Scorer
from tests.support.servers import words

CUT, OVERFLOW = (422, "truncation_refused"), (422, "context_length_exceeded")
EMBED, EMBEDDINGS = "/v2/embed", "/v1/embeddings"


@pytest.fixture
def scorer(start):
    return lambda method="apart": start.server(Scorer(method))


def rerank(*sizes, query=6, **fields):
    return {"query": words(query), "documents": [words(size) for size in sizes], **fields}


@pytest.mark.parametrize(("method", "billed"), [("apart", 130), ("paired", 143)])
async def test_the_simulator_and_the_proxy_give_what_real_models_billed(
    serve, scorer, method, billed
):
    server = scorer(method)
    assert server.post("/rerank", rerank(5, 11, 100)).json["usage"]["prompt_tokens"] == billed
    assert (await (await serve(server)).post("/rerank", rerank(5, 11, 100))).total == billed


@pytest.mark.parametrize("flags", [(), ("--tokenizer", BERT)], ids=["tokenize", "local"])
@pytest.mark.parametrize("method", ["apart", "paired", "joined"])
async def test_every_name_and_shape_is_counted_as_billed(serve, scorer, method, flags):
    proxy, documents = await serve(scorer(method), *flags), ["day trip", "", "東京"]
    for path, body in (
        *((f"{v}/rerank", {"query": "Sun", "documents": documents}) for v in ("", "/v1", "/v2")),
        ("/score", {"queries": ["Sun", "", "b c"], "documents": documents}),
        ("/v1/score", {"queries": "Sun", "items": documents}),
        ("/score", {"data_1": "Sun", "data_2": "day"}),
        ("/invocations", {"text_1": ["Sun"], "text_2": documents}),
    ):
        reply = await proxy.post(path, body)
        assert (reply.total, reply.headers["X-Admission-Exact"]) == (
            reply.json["usage"]["prompt_tokens"],
            None,
        )


async def test_a_pair_is_held_to_the_length_only_where_it_runs_as_one(serve, scorer):
    apart, paired = await serve(scorer("apart")), await serve(scorer("paired"))
    assert (await apart.post("/rerank", rerank(1, 200, query=200))).status == 200
    assert (await paired.post("/rerank", rerank(1, 247))).status == 200
    reply = await paired.post("/rerank", rerank(1, 248))
    assert (reply.outcome, "`documents[1]` has 257 tokens" in reply.message) == (OVERFLOW, True)
    assert "`query` has 257" in (await apart.post("/rerank", rerank(1, query=255))).message
    assert "`documents[2]` has 257" in (await apart.post("/rerank", rerank(1, 1, 255))).message


async def test_where_no_formula_gives_the_bill_the_route_stays_closed(serve, scorer, vllm):
    for server, why in (scorer("unknown"), "No known way"), (vllm, "answered 404"):
        reply = await (await serve(server)).post("/v1/rerank", rerank(1))
        assert (reply.outcome, why in reply.message) == ((403, "route_not_guarded"), True)
        assert "--pass /v1/rerank" in reply.message
        assert not server.received("/v1/rerank")


@pytest.mark.parametrize(
    ("switch", "harmless"),
    [("max_tokens_per_doc", 20), ("max_tokens_per_query", 6), ("truncate_prompt_tokens", 29)],
)
async def test_a_switch_passes_just_while_it_would_cut_nothing(serve, scorer, switch, harmless):
    proxy = await serve(scorer("paired"))
    assert (await proxy.post("/rerank", rerank(3, 20, **{switch: str(harmless)}))).status == 200
    reply = await proxy.post("/rerank", rerank(3, 20, **{switch: harmless - 1}))
    assert (reply.outcome, reply.json["error"]["param"]) == (CUT, switch)


async def test_embed_cuts_by_default_and_the_proxy_refuses(serve, scorer):
    server = scorer()
    long = {"texts": ["a", words(600)]}
    assert server.post(EMBED, long).json["meta"]["billed_units"]["input_tokens"] == 3 + 256
    proxy = await serve(server)
    reply = await proxy.post(EMBED, long)
    assert (reply.outcome, "`texts[1]` has 602" in reply.message) == (OVERFLOW, True)
    assert (await proxy.post(EMBED, {"texts": [words(254)]})).total == 256
    assert (await proxy.post(EMBED, {"texts": [words(9)], "max_tokens": 10})).outcome == CUT
    spaced = {"texts": ["a" + " " * 5000 + "b"], "truncate": "START"}
    assert (await proxy.post(EMBED, spaced)).outcome == CUT


async def test_the_prefix_of_an_input_type_is_counted(serve, scorer):
    proxy = await serve(scorer())
    reply = await proxy.post(EMBED, {"texts": ["a", words(251)], "input_type": "query"})
    assert reply.total == reply.json["meta"]["billed_units"]["input_tokens"] == 6 + 256
    assert (await proxy.post(EMBED, {"texts": [words(252)], "input_type": "query"})).status == 422
    assert (await proxy.post(EMBED, {"texts": ["a"], "input_type": "odd"})).status == 400


async def test_max_embed_len_is_found(serve, scorer):
    server = scorer()
    server.max_embed_len = 128
    proxy, long = await serve(server), {"input": "word " * 200, "truncate_prompt_tokens": -1}
    assert server.post(EMBEDDINGS, long).json["usage"]["prompt_tokens"] == 128
    for path, body in (EMBEDDINGS, long), ("/invocations", long), (EMBED, {"texts": [words(127)]}):
        reply = await proxy.post(path, body)
        assert (reply.status, "128 fit (the server's max_embed_len)" in reply.message) == (
            422,
            True,
        )
    assert (await proxy.post(EMBEDDINGS, long | {"input": words(126)})).status == 200


async def test_an_invocation_with_two_shapes_is_uncountable(serve, scorer):
    proxy = await serve(scorer())
    assert (await proxy.post("/invocations", rerank(1, input="a"))).code == "uncountable"
    assert (
        await proxy.post("/score", rerank(1, text_1="a", text_2="b", queries="c"))
    ).status == 422


async def test_thousands_of_inputs_are_admitted_up_to_a_stated_limit(serve, scorer):
    proxy = await serve(scorer(), "--tokenizer", BERT)
    assert (await proxy.post(EMBEDDINGS, {"input": ["a"] * 2048})).total == 3 * 2048
    assert (await proxy.post("/rerank", rerank(*[1] * 2048))).status == 200
    assert "the limit is 16384" in (await proxy.post(EMBEDDINGS, {"input": ["a"] * 16385})).message


async def test_a_short_bill_is_withheld_where_a_switch_may_cut_a_document(serve, start):
    proxy = await serve(start.server(Scorer("paired")))
    body = {"query": "a", "documents": [words(50)], "max_tokens_per_doc": 60}
    assert (await proxy.post("/rerank", body, {"X-Bill": "20"})).outcome == (502, "count_mismatch")


class LowerCasing(Scorer):
    """A sentence-transformers model with `do_lower_case`, whose tokenizer keeps capitals."""

    def pool(self, body):
        return super().pool(body | {"input": body["input"].lower()})


async def test_a_model_that_lowers_its_input_is_counted_so_with_no_field_that_cuts(serve, start):
    proxy = await serve(start.server(LowerCasing("apart", model=MODEL)))
    reply = await proxy.post("/v1/embeddings", {"input": "SHOUTED WORDS NEED MORE TOKENS"})
    assert reply.headers["X-Admission-Prompt-Tokens"] == str(reply.json["usage"]["prompt_tokens"])


async def test_a_long_document_is_advised_no_length_that_the_model_may_lack(serve, start):
    proxy = await serve(start.server(Scorer("paired")))
    reply = await proxy.post("/v1/rerank", {"query": "Who won?", "documents": [words(700)]})
    assert "Split it into shorter texts. If the model allows," in reply.message
