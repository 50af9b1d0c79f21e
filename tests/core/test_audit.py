import pytest

from admission.core.audit import Confirmed, Over, Short, Unchecked, audit
from admission.core.count import NO_COUNT, Basis, Count, Slack

EXACT = Count.of([100], Basis.SERVER)
ROUGH = EXACT.within(Slack(below=5, above=3))
# llama.cpp reports the usage of one prompt of a list.
ANY_ONE_OF_TWO = Count((100, 200), 300, range(100, 301), Basis.SERVER)


@pytest.mark.parametrize(
    ("count", "usage", "found"),
    [
        (EXACT, 99, Short),
        (EXACT, 100, Confirmed),
        (EXACT, 101, Over),
        (EXACT, None, Unchecked),
        (ROUGH, 94, Short),
        (ROUGH, 95, Confirmed),
        (ROUGH, 103, Confirmed),
        (ROUGH, 104, Over),
        (NO_COUNT, 100, Unchecked),
        (ANY_ONE_OF_TWO, 99, Short),
        (ANY_ONE_OF_TWO, 100, Unchecked),
        (ANY_ONE_OF_TWO, 300, Confirmed),
    ],
)
def test_usage_is_judged_by_the_range_that_would_confirm_the_count(count, usage, found):
    assert type(audit(count, usage)) is found
