from admission.core.count import NO_COUNT, Basis, Count, Slack
from admission.core.limits import UNLIMITED


def test_only_the_total_confirms_an_exact_count():
    assert Count.of([3, 4], Basis.SERVER) == Count((3, 4), 7, range(7, 8), Basis.SERVER)
    assert Count.of([3, 4], Basis.TRUSTED, total=5) == Count((3, 4), 5, range(5, 6), Basis.TRUSTED)


def test_a_count_of_no_prompt_is_false():
    assert (bool(NO_COUNT), bool(Count.of([0], Basis.SERVER))) == (False, True)


def test_a_lower_bound_knows_which_prompt_it_is_of():
    assert Count.lower_bound(9) == Count((9,), 9, range(9, UNLIMITED), Basis.BOUND)
    assert Count.lower_bound(9, 2).prompts == (0, 0, 9)


def test_slack_widens_the_range_and_makes_an_estimate():
    count = Count.of([100], Basis.SERVER).within(Slack(below=5, above=3, share=0.1))
    assert (count.usage_range, count.basis) == (range(85, 104), Basis.ESTIMATE)


def test_slack_changes_nothing_where_there_is_none_or_only_a_bound():
    exact = Count.of([100], Basis.SERVER)
    assert exact.within(None) == exact
    assert Count.lower_bound(9).within(Slack(1, 1)) == Count.lower_bound(9)


def test_a_resized_count_keeps_its_slack():
    count = Count.of([10, 20], Basis.SERVER).within(Slack(below=2, above=1)).resized([15, 25])
    assert count == Count((15, 25), 40, range(38, 42), Basis.ESTIMATE)
