"""Follow the advice that is particular to vLLM (`make test-unread`).

This vLLM has no engine, so a request counts as answered whole if it is admitted and rendered whole.
"""

import re

from tests.support.real import render_server
from tests.support.requests import CHAT, chat
from tests.support.servers import words


def check_whole(proxy, server, body):
    verdict = proxy.post(f"/admission/check{CHAT}", body).json
    rendered = server.post(f"{CHAT}/render", body).json["token_ids"]
    assert (verdict["admit"], verdict["total_tokens"]) == (True, len(rendered))


def test_a_longer_context_and_a_field_that_cuts(start):
    body = chat(words(600), max_tokens=200)
    with render_server("--max-model-len", 512) as server:
        message = start.proxy(server).post(CHAT, body).message
    flags = re.search(r"If the model allows, start vLLM with (--max-model-len \d+);", message)[1]
    with render_server(*flags.split()) as server:
        proxy = start.proxy(server)
        message = proxy.post(CHAT, body | {"truncate_prompt_tokens": 5}).message
        assert "Send the request without it" in message
        check_whole(proxy, server, body)
