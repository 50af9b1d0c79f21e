import pytest

from admission.core.audit import Confirmed, Over, Short, Unchecked, audit
from admission.core.count import NO_COUNT, Basis, Count, Slack

EXACT = Count.of([100], Basis.SERVER)
ROUGH = EXACT.within(Slack(below=5, above=3))


@pytest.mark.parametrize(
    ("count", "bill", "found"),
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
    ],
)
def test_a_bill_is_judged_by_the_range_that_would_confirm_the_count(count, bill, found):
    assert type(audit(count, bill)) is found
