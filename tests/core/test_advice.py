"""The length that a refusal advises leaves room for an answer, and is one that the model has."""

import pytest

from admission.core.advice import advice_on_context, roomy_length


@pytest.mark.parametrize(
    ("needed", "advised"),
    [(110, 1024), (512, 1024), (513, 2048), (4096, 5120), (4097, 6144), (100_000, 125_952)],
)
def test_it_is_round_and_roomy(needed, advised):
    assert roomy_length(needed) == advised


@pytest.mark.parametrize(
    ("needed", "advice"),
    [
        (110, "For a longer context, set 1024."),
        (
            8192,
            "For a longer context, set 8192. That is all that the model allows, "
            "so the prompt may need shortening too.",
        ),
        (8193, "The model was trained for 8192 tokens, so no setting would do."),
    ],
)
def test_it_stays_within_the_models_own(needed, advice):
    assert advice_on_context(needed, 8192, lambda length: f"set {length}") == advice
