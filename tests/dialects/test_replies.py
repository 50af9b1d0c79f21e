import json

import pytest

from admission.dialects.replies import ReplyScanner

_DECOY = {"usage": {"prompt_tokens": 99}}
REPLIES = {
    "chat": json.dumps(
        {"text": json.dumps(_DECOY), "usage": {"prompt_tokens": 7}, "ids": [1] * 900}
    ),
    "tool input first": json.dumps({"content": [{"input": _DECOY}], "usage": {"input_tokens": 7}}),
    "stream": 'data: {"usage":null}\n\n'
    'data: {"usage":{"x":{},"prompt_tokens":7}}\n\ndata: [DONE]\n\n',
    "anthropic": 'data: {"message":{"usage":{"input_tokens":3,"cache_read_input_tokens":4}}}\n\n'
    'data: {"usage":{"output_tokens":2}}\n\n',
}


@pytest.mark.parametrize("size", [1, 2, 7, 19, 21, 64, 10_000])
@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_the_bill_is_found_wherever_the_chunks_break(reply, size):
    scanner, raw = ReplyScanner(), reply.encode()
    for start in range(0, len(raw), size):
        scanner.feed(raw[start : start + size])
    assert scanner.prompt_tokens() == 7


@pytest.mark.parametrize(
    "reply", [b"", b'{"usage":{"prompt_tok', b'{"usage":{"prompt_tokens":"7"}}']
)
def test_a_reply_with_no_readable_usage_has_no_bill(reply):
    scanner = ReplyScanner()
    scanner.feed(reply)
    assert scanner.prompt_tokens() is None
