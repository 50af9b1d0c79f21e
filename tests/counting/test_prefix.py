"""Shared-prefix counting, held equal to tokenizing every prompt whole."""

import asyncio
from functools import cache
from os.path import commonprefix
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from admission.counting.local import LocalTokenizer
from admission.counting.prefix import Fan, count_fan
from admission.counting.prompts import Text
from admission.testing.simulator import MODEL
from tests.support.servers import tokenizer

every_tokenizer = pytest.mark.parametrize(
    "name", [MODEL, "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]
)
ATOMS = [
    *"a0 7=-\n\t.é東🙂'",
    *("ab", " the", "123", "\r\n", " \n", "👩‍🔬", "の", "\x04", "'s", "\u00a0", "e\u0301"),
    *("<|im_end|>", "<|im_", "end|>", "<|end_of_text|>", "<|start_of_role|>", "<think>"),
]
runs = st.builds(
    str.__mul__, st.sampled_from(ATOMS), st.sampled_from([1, 1, 2, 3, 17, 255, 256, 700, 1301])
)
awkward = st.lists(runs, max_size=6).map("".join)


@cache
def local(name):
    """It shares what transformers has loaded, which takes seconds for a large vocabulary."""
    with mock.patch("admission.counting.local.load_pretrained", tokenizer):
        return LocalTokenizer(name)


@every_tokenizer
@settings(max_examples=150)
@given(head=awkward, tails=st.lists(awkward, min_size=1, max_size=4))
@example(head="words " * 200 + ".\n" + " " * 900, tails=["x", "\nx"])
@example(head="words " * 200 + "0" * 1000, tails=["1", "22", ""])
@example(head="words " * 200, tails=["same", "same"])
@example(head="words " * 200 + "<|im_", tails=["end|>", "other"])
def test_counts_and_shared_head_equal_whole_prompt_counting(name, head, tails):
    async def encode(texts):
        backend = tokenizer(name).backend_tokenizer
        return [one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=False)]

    prompts = [head + tail for tail in tails]
    whole = asyncio.run(encode(prompts))
    shared = len(commonprefix(whole)) if len(whole) > 1 else 0
    assert asyncio.run(count_fan(Fan.of(prompts), encode)) == ([len(ids) for ids in whole], shared)


@given(st.lists(st.text(alphabet="ab", max_size=6), min_size=1, max_size=5))
def test_a_fan_holds_its_prompts(prompts):
    fan = Fan.of(prompts)
    assert (fan.head, [fan.head + tail for tail in fan.tails]) == (commonprefix(prompts), prompts)


@every_tokenizer
@settings(max_examples=150)
@given(awkward | st.text(max_size=60), st.booleans())
def test_the_fast_engine_gives_transformers_ids(name, text, special):
    assert local(name).engine == "fastokens"
    assert local(name).ids(Text(text, special)) == tokenizer(name).encode(
        text, add_special_tokens=special
    )


def test_a_tokenizer_that_is_not_bpe_counts_in_full_though_its_file_truncates():
    wordpiece = LocalTokenizer("sentence-transformers/all-MiniLM-L6-v2")
    assert wordpiece.engine == "tokenizers"
    assert [wordpiece.length(Text("word " * size, True)) for size in (1, 900)] == [3, 902]
