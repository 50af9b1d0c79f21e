"""Whether prompts fit: each limit at its very edge, and the words of its refusal."""

from dataclasses import replace

import pytest

from admission.core.count import Basis, Count, Slack
from admission.core.errors import Code, Excess
from admission.core.inputs import (
    Slicing,
    Truncation,
    advice_for,
    ceiling,
    check_length,
    check_prompt_count,
    check_total,
    check_truncation,
)
from admission.core.limits import InputLimit, Limits, Shape, Window
from tests.support.refusals import refusal_from

LIMITS = Limits(cap=1000, total_cap=1000, model_len=100)
BATCH = Window(100, InputLimit(40, "the batch"))
ADVISING = Window(100, advice="Raise it to {}.".format)
LAST_BLOCK = "the last whole block that leaves tokens for output"


def count_of(*lengths, **fields):
    return replace(Count.of(lengths, Basis.SERVER), **fields)


@pytest.mark.parametrize(
    ("changes", "generates", "expected"),
    [
        ({}, True, (99, 100, "the model length less one token of output")),
        ({}, False, (100, 100, "the model length")),
        ({"cap": 99}, True, (99, 99, "the cap, which --cap sets")),
        ({"cap": 7, "cap_is_clients_own": True}, True, (7, 7, "this client's own cap")),
        ({"pooling_len": 64}, False, (64, 64, "the longest pooling shape")),
        ({"pooling_len": 64}, True, (99, 100, "the model length less one token of output")),
        ({"block_size": 20}, True, (80, 80, LAST_BLOCK)),
        ({"block_size": 33}, True, (99, 99, LAST_BLOCK)),
        ({"block_size": 20}, False, (100, 100, "the model length")),
        ({"shapes": (Shape(64, 9), Shape(32, 9))}, True, (64, 64, "the longest warmup shape")),
        ({"window": BATCH}, True, (40, 40, "the batch")),
    ],
)
def test_the_tightest_limit_is_the_ceiling(changes, generates, expected):
    is_a_cap = "cap" in expected[2]
    assert ceiling(replace(LIMITS, **changes), generates=generates) == (*expected, is_a_cap)


def test_a_margin_is_kept_below_the_servers_limit_and_not_below_the_cap():
    name = "the model length, less 8 for an unconfirmed count"
    assert ceiling(LIMITS, generates=False, margin=8) == (92, 100, name, False)
    assert ceiling(replace(LIMITS, cap=92), generates=False, margin=8).longest_prompt == 92


@pytest.mark.parametrize(
    ("least_output", "margin", "longest"), [(0, 0, 100), (1, 0, 99), (0, 8, 92)]
)
def test_a_prompt_fits_up_to_the_ceiling(least_output, margin, longest):
    how = {"least_output": least_output, "param": "prompt"}
    check_length(count_of(1, longest, margin=margin), LIMITS, **how)
    refusal = refusal_from(check_length, count_of(1, longest + 1, margin=margin), LIMITS, **how)
    assert (refusal.code, refusal.param) == (Code.CONTEXT_LENGTH_EXCEEDED, "prompt")
    assert (refusal.limit, refusal.over) == (100, 1)


@pytest.mark.parametrize(
    ("count", "name", "subject"),
    [
        (count_of(120), None, "it has 120"),
        (count_of(120), "prompt[3]", "`prompt[3]` has 120"),
        (count_of(120).within(Slack(1, 1)), None, "it is put at 120"),
        (Count.lower_bound(120), None, "it has at least 120"),
    ],
)
def test_a_refusal_says_how_sure_the_size_is(count, name, subject):
    limits = replace(LIMITS, window=ADVISING)
    refusal = refusal_from(check_length, count, limits, least_output=5, param="prompt", name=name)
    detail = f"{subject} tokens where 99 fit (the model length less one token of output)"
    assert refusal.excess == Excess(21, detail, "Raise it to 125.")


LIFT = "To lift the cap, start the proxy with --cap auto."


@pytest.mark.parametrize(
    ("changes", "needed", "advice"),
    [
        ({"cap": 50}, 51, ""),
        ({"cap": 50}, 52, LIFT),
        ({"cap": 50, "cap_is_clients_own": True}, 52, ""),
        ({"window": ADVISING}, 100, ""),
        ({"window": ADVISING}, 101, "Raise it to 101."),
        ({"window": ADVISING, "cap": 50}, 101, f"{LIFT} Raise it to 101."),
    ],
)
def test_advice_names_only_the_limits_that_are_in_the_way(changes, needed, advice):
    assert advice_for(needed, replace(LIMITS, **changes)) == advice


@pytest.mark.parametrize(
    ("basis", "verb"), [(Basis.SERVER, "have"), (Basis.ESTIMATE, "are put at")]
)
def test_a_decision_fits_up_to_the_total_cap(basis, verb):
    check_total(Count.of([1], basis, total=1000), LIMITS, "questions")
    refusal = refusal_from(check_total, Count.of([1], basis, total=1001), LIMITS, "questions")
    assert (refusal.limit, refusal.over, refusal.param) == (1000, 1, "questions")
    assert refusal.excess.detail == (
        f"the state and all its questions {verb} 1001 tokens "
        "where 1000 fit (the total cap, which --total-cap sets)"
    )


def test_the_number_of_prompts_is_limited():
    check_prompt_count(1024, "prompt")
    refusal = refusal_from(check_prompt_count, 1025, "prompt")
    assert refusal.message == "`prompt` makes 1025 prompts; the limit is 1024."
    assert refusal.param == "prompt"


@pytest.mark.parametrize(
    ("keep", "window", "margin", "longest"),
    [
        (50, Window(100), 0, 50),
        (50, Window(100), 8, 42),
        (0, Window(100), 0, 0),
        (-1, Window(100), 0, 100),
        (-1, Window(100, cuts_for_output=True), 0, 70),
        (-1, BATCH, 0, 40),
    ],
)
def test_a_switch_is_harmless_up_to_what_it_keeps(keep, window, margin, longest):
    switch = Truncation("switch", keep)
    limits = replace(LIMITS, window=window)
    check_truncation(switch, count_of(longest, margin=margin), limits, 30, None)
    over = count_of(longest + 1, margin=margin)
    refusal = refusal_from(check_truncation, switch, over, limits, 30, None)
    assert (refusal.code, refusal.param) == (Code.TRUNCATION_REFUSED, "switch")
    assert refusal.message == (
        f"`switch` would let the server keep only {longest + margin} of the prompt's "
        f"{longest + 1} tokens. Send the request without it, or with less text."
    )


def test_an_output_limit_that_fills_the_context_leaves_a_switch_nothing_to_keep():
    limits = replace(LIMITS, window=Window(100, cuts_for_output=True))
    switch = Truncation("switch", -1)
    refusal = refusal_from(check_truncation, switch, count_of(5), limits, 500, "input[2]")
    assert "keep only 0 of the 5 tokens of `input[2]`." in refusal.message


def test_slicing_by_characters_is_refused_beyond_what_is_sure_to_be_kept():
    def slicing(characters):
        return Truncation("switch", -1, Slicing("side", characters))

    check_truncation(slicing(1200), count_of(5), LIMITS, 0, None)
    refusal = refusal_from(check_truncation, slicing(1201), count_of(5), LIMITS, 0, None)
    assert (refusal.code, refusal.param) == (Code.TRUNCATION_REFUSED, "side")
    assert refusal.message == (
        "`side` lets the server slice a prompt by characters before it counts tokens. "
        "This one has 1201, and only 1200 are sure to be kept. Send the request without it."
    )
