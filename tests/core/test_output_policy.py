"""The output rules as pure functions, held to Spyre's own verdicts."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from admission.core.count import Basis, Count
from admission.core.errors import Refusal
from admission.core.inputs import check_length
from admission.core.limits import Limits, Shape
from admission.core.output import OutputAsk, decide_output
from tests.support.requests import DATA

ROWS = json.loads((DATA / "spyre-limits.json").read_text())
SHAPES = Limits(32000, 32000, 264, shapes=(Shape(64, 200), Shape(128, 20)))


def forwarded(limits, prompts, tokens=None, margin=0, **ask):
    """The output limit that the server would receive."""
    count = replace(Count.of(prompts, Basis.SERVER), margin=margin)
    check_length(count, limits, least_output=1, param="prompt")
    written = decide_output(OutputAsk("max_tokens", tokens, **ask), count, limits)
    return written.tokens if written else tokens


def refusal(*arguments, **options):
    with pytest.raises(Refusal) as caught:
        forwarded(*arguments, **options)
    return caught.value


def spyre_takes_unchanged(limits, prompt, tokens):
    if tokens < 1 or prompt + tokens > limits.model_len:
        return False
    if limits.shapes:
        return any(prompt <= length and tokens <= new for length, new in limits.shapes)
    return math.ceil(prompt / limits.block_size) * limits.block_size + tokens <= limits.model_len


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['mode']}-{row['prompt_tokens']}")
def test_spyres_recorded_verdicts_hold(row):
    config, prompts = row["config"], [row["prompt_tokens"]]
    shapes = [
        Shape(one["prompt_length"], one["new_tokens"]) for one in config.get("warmup_shapes", [])
    ]
    limits = Limits(10**6, 10**6, config["max_model_len"], tuple(shapes), config.get("block_size"))
    if row["accepted"]:
        assert forwarded(limits, prompts, row["max_tokens"]) == (
            row["max_tokens"] or row["default_max_tokens"]
        )
    else:
        expected = (
            "max_tokens_too_large" if row["default_max_tokens"] else "context_length_exceeded"
        )
        assert refusal(limits, prompts, row["max_tokens"]).code == expected
    if row["default_max_tokens"]:
        assert forwarded(limits, prompts) == row["default_max_tokens"]


@st.composite
def hardware(draw):
    options = {
        "default_max_tokens": draw(st.none() | st.integers(1, 300)),
        "clamp": draw(st.booleans()),
    }
    if draw(st.booleans()):
        return Limits(10**6, 10**6, draw(st.integers(65, 600)), block_size=64, **options)
    shape = st.builds(Shape, st.sampled_from([64, 128, 256]), st.integers(2, 200))
    shapes = tuple(draw(st.lists(shape, min_size=1, max_size=3)))
    return Limits(10**6, 10**6, max(map(sum, shapes)), shapes, **options)


@settings(max_examples=1000)
@given(
    hardware(),
    st.lists(st.integers(1, 300), min_size=1, max_size=3),
    st.none() | st.integers(1, 300),
    st.integers(0, 60),
    st.sampled_from([0, 8]),
)
def test_spyre_takes_whatever_is_forwarded_and_nothing_it_takes_is_refused(
    limits, prompts, tokens, floor, margin
):
    floor = min(floor, tokens or floor)
    try:
        sent = forwarded(limits, prompts, tokens, margin, floor=floor)
    except Refusal:
        least = max(floor, 1) if limits.clamp or tokens is None else tokens
        assert margin or not all(spyre_takes_unchanged(limits, one, least) for one in prompts)
    else:
        assert sent >= floor
        assert all(spyre_takes_unchanged(limits, one + margin, sent) for one in prompts)
        assert tokens is None or sent == tokens or (limits.clamp and sent < tokens)


def test_with_nothing_configured_the_limit_is_left_alone():
    assert forwarded(Limits(100, 100, 100), [50], 9000, floor=9000) == 9000
    assert forwarded(Limits(100, 100, 100), [50]) is None


@pytest.mark.parametrize(
    ("default", "ask", "filled"),
    [
        (None, {"unset_means": 16}, 16),
        (50, {"unset_means": 16}, 50),
        (500, {}, 90),
        (50, {"floor": 70}, 70),
    ],
)
def test_what_an_unset_limit_becomes(default, ask, filled):
    limits = Limits(999, 999, 154, block_size=64, default_max_tokens=default)
    assert forwarded(limits, [10], **ask) == filled


def test_an_unconfirmed_count_loses_eight_tokens_of_room():
    assert forwarded(Limits(999, 999, 100, default_max_tokens=999), [10], margin=8) == 82


def test_an_excess_names_the_largest_that_passes_and_blames_the_prompt_only_if_it_is_to_blame():
    shorter_would_do, nothing_would = refusal(SHAPES, [65], 200), refusal(SHAPES, [65], 201)
    assert "is 20." in shorter_would_do.message
    assert "exceeds the context window" in shorter_would_do.message
    assert "context" not in nothing_would.message


def test_min_tokens_above_the_room_is_refused_even_when_clamping():
    limits = Limits(999, 999, 84, (Shape(64, 20),), clamp=True)
    error = refusal(limits, [10], 50, floor=21)
    assert error.code == "min_tokens_too_large"
    assert "`min_tokens`" in error.message
    assert "leaves 20" in error.message
