import pytest

from admission.core.inputs import ceiling
from admission.core.limits import Limits


@pytest.mark.parametrize(("generates", "longest"), [(True, 99), (False, 100)])
def test_a_prompt_leaves_one_token_only_if_there_is_output(generates, longest):
    found = ceiling(Limits(cap=1000, total_cap=1000, model_len=100), generates=generates)
    assert (found.longest_prompt, found.limit) == (longest, 100)
