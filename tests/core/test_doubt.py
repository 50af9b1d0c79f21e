"""A count in doubt is exact only once a usage has confirmed its form."""

import pytest

from admission.core.count import Basis, Count, Slack
from admission.core.doubt import Confirmations, Doubt

COUNT = Count.of([50], Basis.SERVER)
DOUBT = Doubt("a form", Slack(below=3, above=4))


@pytest.mark.parametrize(
    ("usages", "is_exact"),
    [
        ([], False),
        ([None], False),
        ([50], True),
        ([50, None], True),
        ([51, 50], False),
        ([50, 51], False),
    ],
)
def test_each_usage_that_is_given_must_have_agreed(usages, is_exact):
    confirmations = Confirmations()
    for usage in usages:
        confirmations.note(confirmations.settle(COUNT, DOUBT), usage)
    settled = confirmations.settle(COUNT, DOUBT)
    assert (settled.exact, settled.usage_range) == (
        is_exact,
        range(50, 51) if is_exact else range(47, 55),
    )
    assert not confirmations.settle(COUNT, DOUBT._replace(form="another")).exact


def test_a_lower_bound_and_a_count_in_no_doubt_stay_as_they_are():
    bound = Count.lower_bound(50)
    assert Confirmations().settle(bound, DOUBT) == bound
    assert Confirmations().settle(COUNT, None) == COUNT


def test_two_counts_add_up_to_the_less_sure():
    estimate = Count.of([7], Basis.SERVER).within(Slack(below=1, above=2))
    assert COUNT.plus(estimate) == Count((50, 7), 57, range(56, 60), Basis.ESTIMATE)
    assert COUNT.plus(COUNT) == Count.of([50, 50], Basis.SERVER)
    assert Count.of([], Basis.SERVER).plus(estimate) == estimate
