"""Retrieval requests against the bills of a vLLM that really embeds or scores.

    pytest tests/real/test_pooling.py --pooling-vllm URL

The server must serve its model as "smol". A route that the model lacks is skipped.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.conversations import maybe_empty, record, some, texts
from tests.support.proxy import Endpoint
from tests.support.servers import words

_options = {"instruction": texts, "max_tokens_per_doc": st.just(50), "top_n": st.just(1)}
_reranks = record(_options, query=maybe_empty, documents=some(maybe_empty) | texts)
_scores = st.one_of(
    record(queries=texts, documents=some(maybe_empty)),
    record(queries=st.just(["a", "Two b"]), items=st.tuples(texts, texts).map(list)),
    record(data_1=texts, data_2=texts),
    record({"add_special_tokens": st.booleans()}, text_1=texts, text_2=some(texts)),
)
_inputs = record({"truncate_prompt_tokens": st.just(-1)}, input=some(texts))
_embeds = record({"truncate": st.sampled_from(["NONE", "START", "END"])}, texts=some(texts))


@pytest.fixture(scope="module")
def pooling(request):
    return Endpoint(request.config.getoption("--pooling-vllm", skip=True))


@pytest.fixture(scope="module")
def proxy(shared, pooling):
    # A model with no template for it never reads an instruction.
    return shared.proxy(pooling, "--allow-unread", "instruction")


def billed(reply):
    if "meta" not in reply.json:
        return reply.json["usage"]["prompt_tokens"]
    return reply.json["meta"]["billed_units"]["input_tokens"]


def served(pooling, path):
    if pooling.post(path, {}).status == 404:
        pytest.skip(f"this model has no {path}")


@pytest.mark.parametrize(
    ("path", "bodies"),
    [
        *((path, _reranks) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
        *((path, _scores) for path in ("/score", "/v1/score")),
        *((path, _inputs) for path in ("/v1/embeddings", "/classify", "/pooling")),
        ("/v2/embed", _embeds),
        ("/invocations", _reranks | _scores | _inputs),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_generated_requests_are_counted_as_billed(proxy, pooling, path, bodies):
    @settings(max_examples=40)
    @given(bodies)
    def compare(body):
        direct, reply = pooling.post(path, body), proxy.post(path, body)
        assert reply.status == direct.status, reply.body
        if direct.status == 200:
            assert (reply.total, reply.headers["X-Admission-Exact"]) == (billed(direct), None)

    served(pooling, path)
    compare()


@pytest.mark.parametrize(
    ("path", "field", "fields"),
    [
        ("/rerank", "documents", {"query": "a b", "truncate_prompt_tokens": -1}),
        ("/rerank", "documents", {"query": "a b", "max_tokens_per_doc": 60}),
        ("/score", "text_1", {"text_2": "a", "max_tokens_per_query": 60}),
        ("/v1/embeddings", "input", {"truncate_prompt_tokens": -1}),
        ("/invocations", "input", {"truncate_prompt_tokens": -1}),
        ("/classify", "input", {"truncate_prompt_tokens": 60}),
        ("/v2/embed", "texts", {}),
        ("/v2/embed", "texts", {"max_tokens": 60, "truncate": "START"}),
    ],
    ids=range(8),
)
def test_a_request_is_refused_from_the_very_size_that_the_server_cuts(
    proxy, pooling, path, field, fields
):
    def request(size):
        return {field: [words(size)], **fields}

    served(pooling, path)
    bills = [billed(pooling.post(path, request(size))) for size in (1, 9000)]
    fits = 1 + bills[1] - bills[0]
    assert proxy.post(path, request(fits)).total == bills[1]
    assert proxy.post(path, request(fits + 1)).status == 422


def test_thousands_of_documents(proxy):
    reply = proxy.post("/rerank", {"query": "a", "documents": ["b"] * 2048})
    assert reply.total == billed(reply)
