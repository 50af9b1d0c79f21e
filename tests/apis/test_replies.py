import gzip
import json
import zlib

import brotli
import pytest

from admission.apis.common import CHAT, EMBEDDINGS, MESSAGES
from admission.apis.replies import ReplyScanner
from admission.backends.ollama.table import CHAT as NATIVE

_DECOY = {"usage": {"prompt_tokens": 99}}
_USAGE = 'data: {"usage":{"x":{},"prompt_tokens":7}}\n\n'
_DONE = "data: [DONE]\n\n"
# The API, whether it is a stream, and the reply.
REPLIES = {
    "chat": (
        CHAT,
        False,
        json.dumps({"text": json.dumps(_DECOY), "usage": {"prompt_tokens": 7}, "ids": [1] * 900}),
    ),
    "tool input first": (
        MESSAGES,
        False,
        json.dumps({"content": [{"input": _DECOY}], "usage": {"input_tokens": 7}}),
    ),
    "stream": (CHAT, True, 'data: {"usage":null}\n\n' + _USAGE + _DONE),
    "anthropic": (
        MESSAGES,
        True,
        'data: {"message":{"usage":{"input_tokens":3,"cache_read_input_tokens":4}}}\n\n'
        'data: {"usage":{"output_tokens":2}}\n\ndata: {"type":"message_stop"}\n\n',
    ),
    "ollama": (NATIVE, True, '{"done":false}\n{"done":true,"prompt_eval_count":7}\n'),
}
PACKERS = {"": bytes, "gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress}


def scan(api, streamed, raw, size=1 << 30, encoding=""):
    scanner = ReplyScanner(api, streamed=streamed, encoding=encoding)
    for start in range(0, len(raw), size):
        scanner.feed(raw[start : start + size])
    return scanner.answered()


@pytest.mark.parametrize("encoding", PACKERS)
@pytest.mark.parametrize("case", REPLIES.values(), ids=REPLIES)
def test_the_usage_is_found_wherever_the_chunks_break(case, encoding):
    api, streamed, reply = case
    raw = PACKERS[encoding](reply.encode())
    for size in 1, 2, 7, 19, 64, 10_000:
        assert scan(api, streamed, raw, size, encoding).usage == 7


@pytest.mark.parametrize("case", [one for one in REPLIES.values() if one[1]], ids=range(3))
def test_a_long_stream_may_break_anywhere_in_its_last_events(case):
    api, _, reply = case
    for at in range(len(reply)):
        scanner = ReplyScanner(api, streamed=True)
        scanner.feed(b": waiting\n\n" * 2000 + reply[:at].encode())
        scanner.feed(reply[at:].encode())
        assert scanner.answered().usage == 7, at


@pytest.mark.parametrize(
    "reply",
    [b"", b"<html>Sign in</html>", b'{"usage":{"prompt_tok', b"{}", b"[]", b'{"error":"no"}'],
)
def test_what_is_no_answer(reply):
    assert scan(CHAT, False, reply) is None


@pytest.mark.parametrize("reply", [_USAGE, _DONE, _USAGE + 'data: {"error":{}}\n\n' + _DONE])
def test_a_stream_that_stops_short_or_fails_is_no_answer(reply):
    assert scan(CHAT, True, reply.encode()) is None


def test_an_answer_may_have_no_readable_usage():
    assert scan(CHAT, False, b'{"choices":[],"usage":{"prompt_tokens":"7"}}').usage is None


def test_a_large_reply_must_come_to_its_end():
    raw = json.dumps({"data": [0.5] * 100_000, "usage": {"prompt_tokens": 7}}).encode()
    assert scan(EMBEDDINGS, False, raw, 5000).usage == 7
    assert scan(EMBEDDINGS, False, raw[:-40], 5000) is None
