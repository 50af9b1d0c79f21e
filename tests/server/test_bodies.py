"""Bodies as clients send them, and bodies past the limits."""

import asyncio
import gzip
import json
import threading
import tracemalloc
import zlib

import brotli
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from admission.apis.compression import zstd
from admission.core.errors import Refusal
from admission.core.jsonbody import MAX_DEPTH, MAX_NODES, parse_object
from tests.support.inprocess import soon
from tests.support.proxy import eventually
from tests.support.requests import CHAT, COMPLETIONS, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import words
from tests.support.wire import IDS, Generation, raw_post, read_reply

COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "deflate": zlib.compress,
    "br": brotli.compress,
}
compressed = pytest.mark.parametrize("encoding", COMPRESSORS)


@pytest.fixture(scope="module")
def proxy(shared, shared_vllm):
    return shared.proxy(shared.shim(shared_vllm))


@compressed
def test_a_compressed_body_is_forwarded_decompressed(proxy, vllm, encoding):
    raw = json.dumps(chat("café", user="u" * 3_000_000)).encode()
    assert (
        proxy.post(CHAT, COMPRESSORS[encoding](raw), {"Content-Encoding": encoding.upper()}).status
        == 200
    )
    (seen,) = vllm.received(CHAT)
    assert (seen.body, seen.headers.get("Content-Encoding")) == (raw, None)


@compressed
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-6], lambda data: b"\xff" * 30], ids=["cut", "noise"]
)
def test_a_damaged_body_names_its_encoding(proxy, encoding, damage):
    body = damage(COMPRESSORS[encoding](json.dumps(chat()).encode()))
    reply = proxy.post(CHAT, body, {"Content-Encoding": encoding})
    assert reply.outcome == (400, "invalid_request")
    assert f"declared as {encoding}" in reply.message


def test_an_unknown_encoding_is_named(proxy):
    assert "'lzma'" in proxy.post(CHAT, b"x", {"Content-Encoding": "lzma"}).message


@pytest.mark.parametrize("charset", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_decision_counts_the_same_however_it_is_sent(proxy, charset, chunked):
    request = decision({"café": "東京"})
    raw = ("\r\n" + json.dumps(request, ensure_ascii=False, indent=1).replace("\n", "\r\n")).encode(
        charset
    )
    reply = proxy.post(SYSTEM_ONE, iter([raw[:9], raw[9:]]) if chunked else raw)
    assert reply.json == proxy.post(SYSTEM_ONE, request).json


def test_broken_chunks_get_a_400(proxy):
    with proxy.socket() as sock:
        sock.sendall(
            b"POST /v1/systemone HTTP/1.1\r\nHost: p\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"
        )
        assert read_reply(sock).status == 400


def test_the_size_limit_is_exact_and_applies_after_decompression(start, vllm):
    proxy = start.proxy(vllm, "--max-body-bytes", 1000)
    for size, status in (1000, 200), (1001, 413):
        raw = IDS.ljust(size)
        assert proxy.post(COMPLETIONS, raw).status == status
        assert proxy.post(COMPLETIONS, iter([raw])).status == status
        reply = proxy.post(COMPLETIONS, gzip.compress(raw), {"Content-Encoding": "gzip"})
        assert reply.status == status
    assert "1000 bytes (--max-body-bytes)" in reply.message


def test_a_declared_size_over_the_limit_is_refused_before_the_body_is_asked_for(proxy):
    with proxy.socket() as sock:
        sock.sendall(
            b"POST /v1/systemone HTTP/1.1\r\nHost: p\r\n"
            b"Expect: 100-continue\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert sock.recv(12) == b"HTTP/1.1 413"


def test_hostile_sizes_are_refused_in_bounded_memory_without_tokenizing_them(start, vllm):
    proxy = start.proxy(start.shim(vllm))
    record = "The quick brown fox, number 7. " * 1_300_000
    many = {f"q{number}": {"type": "noul"} for number in range(50_000)}
    bomb = gzip.compress(b" " * 10_000_000) * 100
    cases = [
        (SYSTEM_ONE, decision(record, 3), {}, "context_length_exceeded", "at least"),
        (
            SYSTEM_ONE,
            {"state": "", "questions": {"q": {"type": "noul", "instructions": record}}},
            {},
            "context_length_exceeded",
            "at least",
        ),
        (CHAT, chat(record), {}, "context_length_exceeded", "at least"),
        (COMPLETIONS, completion(record), {}, "context_length_exceeded", "at least"),
        (SYSTEM_ONE, bomb, {"Content-Encoding": "gzip"}, "body_too_large", "--max-body-bytes"),
        (
            SYSTEM_ONE,
            b'{"state":' + b"[" * 50_000 + b"]" * 50_000 + b"}",
            {},
            "invalid_request",
            "limit is 200",
        ),
        (SYSTEM_ONE, {"state": "", "questions": many}, {}, "invalid_request", "limit is 1024"),
        (
            SYSTEM_ONE,
            b'{"state":[' + b"[]," * 13_000_000 + b"0]}",
            {},
            "invalid_request",
            "limit is 3000000",
        ),
    ]
    process, peak, done = psutil.Process(proxy.process.pid), [0], threading.Event()

    def watch_memory():
        while not done.wait(0.005):
            peak[0] = max(peak[0], process.memory_info().rss)

    watcher = threading.Thread(target=watch_memory)
    watcher.start()
    try:
        for path, body, headers, code, named in cases:
            vllm.seen.clear()
            reply = proxy.post(path, body, headers)
            assert (reply.code, named in reply.message) == (code, True)
            assert sum(len(seen.body) for seen in vllm.seen) < 500_000
            if code == "context_length_exceeded":
                assert (reply.headers["X-Admission-Exact"], reply.longest > 32000) == (
                    "false",
                    True,
                )
    finally:
        done.set()
        watcher.join()
    assert peak[0] < 500_000_000
    assert proxy.metric("admission_buffered_bytes") == 0


def test_a_refusal_lets_go_of_the_body_at_once():
    try:
        parse_object(b"{broken")
    except Refusal as refusal:
        kept = refusal.detached()
    assert (kept.__traceback__, kept.__context__) == (None, None)


def test_many_long_questions_are_refused_without_counting_them_all(proxy, vllm):
    asked = {f"q{n}": {"type": "noul", "instructions": f"{n} {words(5000)}"} for n in range(1000)}
    reply = proxy.post(SYSTEM_ONE, {"state": "", "questions": asked})
    assert (reply.json["cap"], reply.headers["X-Admission-Exact"]) == (32000, "false")
    assert reply.longest < 5100 < 32000 < reply.total
    assert sum(len(seen.body) for seen in vllm.seen) < 500_000


def test_up_to_four_times_the_cap_the_count_is_exact(proxy):
    reply = proxy.post(COMPLETIONS, completion(" information" * 128_000))
    assert (reply.status, reply.total, reply.headers["X-Admission-Exact"]) == (422, 128_000, None)


def test_a_long_text_of_few_tokens_is_not_taken_for_a_huge_one(proxy):
    assert proxy.post(COMPLETIONS, completion("-" * 300_000)).status == 200


def test_tokenizes_own_refusal_of_a_long_text_is_an_overflow(proxy):
    reply = proxy.post(COMPLETIONS, completion("7" * 140_000))
    assert reply.outcome == (422, "context_length_exceeded")
    assert (reply.longest, reply.headers["X-Admission-Exact"]) == (131073, "false")


@pytest.mark.parametrize(
    ("flag", "limit"), [("--max-inflight", 1), ("--max-buffered-bytes", len(IDS) + 10)]
)
def test_beyond_capacity_the_answer_is_503_at_once_and_the_probes_still_answer(
    start, vllm, flag, limit
):
    proxy, generation = start.proxy(vllm, flag, limit), Generation(vllm)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        eventually(generation.started.is_set)
        reply = proxy.post(COMPLETIONS, IDS)
        assert (reply.outcome, reply.headers["Retry-After"]) == ((503, "overloaded"), "1")
        assert flag in reply.message
        assert proxy.get("/readyz").status == 200
    generation.proceed.set()
    eventually(lambda: proxy.post(COMPLETIONS, IDS).status == 200)


@given(
    noise=st.text(alphabet='[]{}"\\a 孛崢', max_size=30),
    depth=st.sampled_from([MAX_DEPTH, MAX_DEPTH + 1]),
    charset=st.sampled_from(["utf-8", "utf-16"]),
)
def test_depth_is_measured_outside_strings_only(noise, depth, charset):
    value = noise
    for level in range(depth - 1):
        value = [noise, value, ""] if level % 2 else {noise: value}
    raw = json.dumps({"a": value}, ensure_ascii=False).encode(charset)
    if depth > MAX_DEPTH:
        with pytest.raises(Refusal, match="201 levels"):
            parse_object(raw)
    else:
        assert parse_object(raw) == {"a": value}


def test_numbers_count_as_values_and_punctuation_in_text_does_not():
    text, ids = '["x",1]' * MAX_NODES, MAX_NODES - 4
    opening = json.dumps({"text": text}).encode()[:-1] + b', "ids": [' + b"1," * (ids - 1)
    assert parse_object(opening + b"1]}") == {"text": text, "ids": [1] * ids}
    with pytest.raises(Refusal, match="keys and values"):
        parse_object(opening + b"1,1]}")


@pytest.mark.parametrize("stream", [True, False], ids=["in a stream", "before the reply"])
async def test_a_large_body_is_let_go_once_it_has_been_sent(serve, vllm, stream):
    # With a limit to fill in, the body that goes on is a second copy.
    proxy = await serve(vllm, "--default-max-tokens", 5, "--max-buffered-bytes", "20MiB")
    generation = Generation(vllm, stream=stream)
    vllm.remembers = False
    body = json.dumps(completion([1, 2], user="u" * 8_000_000)).encode()

    def large_blocks_of_the_proxy():
        only_its_own = [tracemalloc.Filter(True, "*/admission/*")]
        traces = tracemalloc.take_snapshot().filter_traces(only_its_own).traces
        return [trace for trace in traces if trace.size > 1_000_000]

    tracemalloc.start()
    try:
        sending = asyncio.create_task(proxy.post(COMPLETIONS, body))
        await soon(generation.started.is_set)
        await soon(lambda: proxy.app.capacity.bytes == 0, patience=5)
        assert not large_blocks_of_the_proxy()
    finally:
        tracemalloc.stop()
        vllm.remembers = True
        generation.proceed.set()
    assert (await sending).status == 200
