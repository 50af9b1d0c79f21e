"""Counts against the bills of a real SGLang.

    pytest tests/real/test_sglang.py --sglang URL

The server must serve SmolLM2-135M-Instruct as "smol", with --allow-auto-truncate,
--context-length 1024 and --max-total-tokens 600.
"""

import pytest

from tests.real.bills import check_counts_equal_bills
from tests.support import plain_conversations as spell
from tests.support.proxy import Endpoint
from tests.support.requests import CHAT, COMPLETIONS, chat, completion
from tests.support.servers import words


@pytest.fixture(scope="module")
def sglang(request):
    return Endpoint(request.config.getoption("--sglang", skip=True))


@pytest.fixture(scope="module")
def proxy(shared, sglang):
    return shared.proxy(sglang)


def with_what_vllm_reads_otherwise(*conversation):
    body = spell.openai_chat(*conversation)
    body["messages"].insert(-1, {"role": "assistant", "content": "So.", "reasoning_content": "Hm."})
    return body | {"add_generation_prompt": False, "tool_choice": "none"}


@pytest.mark.parametrize(
    ("path", "spelling"),
    [
        (CHAT, spell.openai_chat),
        (CHAT, with_what_vllm_reads_otherwise),
        (COMPLETIONS, spell.completion),
    ],
    ids=range(3),
)
def test_the_count_is_the_bill(proxy, path, spelling):
    check_counts_equal_bills(proxy, path, spelling)


def test_the_limit_is_the_caches_and_not_the_contexts(proxy, sglang):
    found = proxy.get("/admission/limits").json
    fits = found["limits"]["max_input_len"]["value"]
    assert (found["server"], fits < 600) == ("sglang", True)
    assert sglang.post(COMPLETIONS, completion(words(700), max_tokens=1)).status == 200
    assert proxy.post(COMPLETIONS, completion(words(fits), max_tokens=1)).total == fits
    assert proxy.post(COMPLETIONS, completion(words(fits + 1), max_tokens=1)).status == 422


@pytest.mark.parametrize(
    "path", ["/generate", "/encode", "/v1/responses", "/v1/messages", "/api/chat"]
)
def test_its_other_prompt_routes_exist_and_are_closed(proxy, sglang, path):
    assert sglang.post(path, b"{").status != 404
    assert proxy.post(path, chat()).outcome == (403, "route_not_guarded")
