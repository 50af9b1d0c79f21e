"""Output limits: each rule at its very edge, and the words of its refusal."""

from dataclasses import replace

import pytest

from admission.core.count import Basis, Count
from admission.core.errors import Code, Excess, overflow_message
from admission.core.limits import UNLIMITED, Limits, Shape, Window
from admission.core.output import OutputAsk, decide_output, least_output, write_limit
from tests.support.refusals import refusal_from

LEFT_ALONE = Limits(cap=1000, total_cap=1000, model_len=100)
STRICT = replace(LEFT_ALONE, slides=True)
CLAMPING = replace(STRICT, clamp=True)
ADVISING = Window(100, advice="Raise it to {}.".format)


def decide(limits, prompt, tokens=None, margin=0, **ask):
    count = replace(Count.of([1, prompt], Basis.SERVER), margin=margin)
    return decide_output(OutputAsk("max_tokens", tokens, **ask), count, limits)


@pytest.mark.parametrize(
    ("limits", "tokens", "ask", "written"),
    [
        (LEFT_ALONE, None, {}, None),
        (LEFT_ALONE, 999, {}, None),
        (LEFT_ALONE, 999, {"misplaced": True}, (999, "copied")),
        (LEFT_ALONE, None, {"misplaced": True}, None),
        (STRICT, 40, {}, None),
        (STRICT, 40, {"misplaced": True}, (40, "copied")),
        (STRICT, None, {}, (40, "filled")),
        (STRICT, None, {"unset_means": 16}, (16, "filled")),
        (STRICT, None, {"unset_means": 16, "floor": 40}, (40, "filled")),
        (replace(STRICT, default_max_tokens=9), None, {"unset_means": 16}, (9, "filled")),
        (CLAMPING, 41, {}, (40, "clamped")),
    ],
)
def test_what_is_written_where_forty_tokens_are_left(limits, tokens, ask, written):
    assert decide(limits, 60, tokens, **ask) == written


@pytest.mark.parametrize(
    ("changes", "prompt", "margin", "left"),
    [
        ({}, 99, 0, 1),
        ({}, 60, 8, 32),
        ({"block_size": 20}, 60, 0, 40),
        ({"block_size": 20}, 61, 0, 20),
        ({"block_size": 20}, 41, 8, 32),
        ({"block_size": 20}, 55, 8, 20),
        ({"shapes": (Shape(64, 30), Shape(80, 5))}, 64, 0, 30),
        ({"shapes": (Shape(64, 30), Shape(80, 5))}, 65, 0, 5),
        ({"shapes": (Shape(64, 30), Shape(80, 5))}, 65, 8, 1),
        ({"shapes": (Shape(90, 30),)}, 80, 0, 20),
    ],
)
def test_the_tokens_that_are_left(changes, prompt, margin, left):
    assert decide(replace(STRICT, **changes), prompt, margin=margin) == (left, "filled")


@pytest.mark.parametrize(("prompt", "left"), [(28, 20), (29, 19)])
def test_a_model_that_generates_twice_gets_half_of_what_is_left_each_time(prompt, left):
    limits = replace(STRICT, window=Window(100, generates_twice=True))
    assert decide(limits, prompt) == (left, "filled")


def test_a_prompt_that_no_shape_holds_leaves_nothing():
    refusal = refusal_from(decide, replace(STRICT, shapes=(Shape(64, 30),)), 65)
    assert "leaves 0 for the answer where 1 are needed" in refusal.message


def test_a_floor_that_does_not_fit_is_refused_even_where_limits_are_lowered():
    refusal = refusal_from(decide, CLAMPING, 60, floor=41, floor_param="budget")
    assert (refusal.code, refusal.param, refusal.limit) == (Code.MIN_TOKENS_TOO_LARGE, "budget", 40)
    assert refusal.message == (
        "`budget` needs 41 tokens of output, but a prompt of 60 tokens leaves 40."
    )


@pytest.mark.parametrize(
    ("tokens", "margin", "a_shorter_prompt_would_do"),
    [(99, 0, True), (100, 0, False), (91, 8, True), (92, 8, False)],
)
def test_a_limit_that_is_too_large_asks_for_a_shorter_prompt_only_if_that_would_do(
    tokens, margin, a_shorter_prompt_would_do
):
    refusal = refusal_from(decide, STRICT, 60, tokens, margin)
    left = 40 - margin
    assert (refusal.code, refusal.param) == (Code.MAX_TOKENS_TOO_LARGE, "max_tokens")
    expected = (
        f"`max_tokens` is {tokens}, but the largest that passes with a prompt of 60 tokens is "
        f"{left}. (max_tokens_too_large, available_tokens: {left}) "
        "Lower it, or start the proxy with --excess-max-tokens clamp."
    )
    if a_shorter_prompt_would_do:
        detail = f"it leaves {left} of the {tokens} tokens asked for"
        expected += f" {overflow_message(100, detail)}"
    assert (refusal.message, refusal.limit) == (expected, left)


def test_a_stump_is_refused_as_a_prompt_that_is_too_long():
    limits = replace(CLAMPING, min_output=2, window=ADVISING)
    assert decide(limits, 98) == (2, "filled")
    refusal = refusal_from(decide, limits, 99)
    detail = "it has 99 tokens, which leaves 1 for the answer where 2 are needed"
    assert (refusal.code, refusal.limit) == (Code.CONTEXT_LENGTH_EXCEEDED, 100)
    assert refusal.excess == Excess(1, f"{detail} (--min-output-tokens)", "Raise it to 101.")


def test_with_nothing_left_no_flag_is_blamed():
    refusal = refusal_from(decide, STRICT, 100)
    assert refusal.excess.detail.endswith("leaves 0 for the answer where 1 are needed")


def test_advice_for_a_model_that_generates_twice_makes_room_for_both_times():
    limits = replace(CLAMPING, min_output=10, window=ADVISING._replace(generates_twice=True))
    assert refusal_from(decide, limits, 60).excess.advice == "Raise it to 112."


@pytest.mark.parametrize(
    ("limits", "tokens", "least"),
    [
        (STRICT, None, 1),
        (STRICT, 30, 30),
        (STRICT, 0, 1),
        (CLAMPING, 30, 1),
        (replace(CLAMPING, min_output=10), 30, 10),
        (replace(CLAMPING, min_output=10), 3, 3),
        (replace(STRICT, min_output=10), None, 10),
        (replace(STRICT, min_output=UNLIMITED), None, UNLIMITED),
    ],
)
def test_the_least_output_is_never_more_than_the_client_asked_for(limits, tokens, least):
    assert least_output(OutputAsk("max_tokens", tokens), limits) == least


@pytest.mark.parametrize(
    ("fields", "body", "expected"),
    [
        ((), {}, {"max_tokens": 7}),
        (("a", "b"), {"a": 1}, {"a": 7, "b": 7}),
        (("options.n",), {"options": None}, {"options": {"n": 7}}),
        (("options.n",), {"options": {"seed": 1, "n": 9}}, {"options": {"seed": 1, "n": 7}}),
    ],
)
def test_a_limit_is_written_to_each_of_its_fields(fields, body, expected):
    write_limit(body, OutputAsk("max_tokens", None, fields=fields), 7)
    assert body == expected
