"""A verdict's summary, and the refusal of unread text."""

import pytest

from admission.core.count import Basis, Count
from admission.core.errors import Code, Excess, Refusal, overflow
from admission.core.output import OutputLimit
from admission.core.unread import Place, Unread, check_unread, places
from admission.core.verdict import Verdict
from tests.support.refusals import refusal_from

NOTHING = dict.fromkeys(
    ("prompt_tokens", "total_tokens", "max_tokens", "exact", "code", "limit", "over", "message")
)


def test_a_summary_has_every_key_whatever_is_known():
    assert Verdict().summary() == {"admit": True, **NOTHING, "unread": []}


def test_the_summary_of_an_admitted_request():
    count = Count.of([3, 4], Basis.SERVER)
    verdict = Verdict(count=count, output=OutputLimit(9, "filled"), unread=(Place.NAME,))
    known = {"prompt_tokens": 4, "total_tokens": 7, "exact": True, "max_tokens": 9}
    assert verdict.summary() == {"admit": True, **NOTHING, **known, "unread": ["name"]}


def test_the_summary_of_a_refused_request():
    refusal = overflow(9, Excess(2, "it has 11"), None)
    known = {"code": "context_length_exceeded", "limit": 9, "over": 2, "message": refusal.message}
    assert Verdict(refusal).summary() == {"admit": False, **NOTHING, **known, "unread": []}


UNREAD = [
    Unread(Place.REASONING, "messages[0]", is_loss=False),
    Unread(Place.SUFFIX, "suffix", is_loss=True),
    Unread(Place.DOCUMENTS, "documents[0]", is_loss=True),
    Unread(Place.DOCUMENTS, "documents[1]", is_loss=True),
]


def test_places_are_listed_once_and_in_order():
    assert places(UNREAD) == ("documents", "reasoning", "suffix")


def test_unread_text_is_refused_unless_it_is_no_loss_or_its_place_is_allowed():
    check_unread(UNREAD, {Place.SUFFIX, Place.DOCUMENTS})
    refusal = refusal_from(check_unread, UNREAD, ())
    assert (refusal.code, refusal.param) == (Code.TRUNCATION_REFUSED, "suffix")
    assert refusal.message == (
        "This model or server never shows `suffix` to the model, so it would go unread. "
        "The same goes for 2 more of the request's texts. "
        "Use a model and a route that fill in the middle, or leave it out. "
        "To accept the loss, start the proxy with --allow-unread suffix,documents."
    )


def test_a_place_with_no_advice_of_its_own_gets_the_usual():
    message = refusal_from(check_unread, UNREAD[2:3], ()).message
    assert (
        "go unread. Put the text in the `content` of the last user message, as one string. To"
        in message
    )


@pytest.mark.parametrize(
    ("path", "is_at_the_start"),
    [("messages[0]", True), ("system[1]", True), ("instructions", True), ("messages[2]", False)],
)
def test_a_system_message_is_not_advised_to_go_where_it_is(path, is_at_the_start):
    with pytest.raises(Refusal) as raised:
        check_unread([Unread(Place.SYSTEM, path, is_loss=True)], ())
    assert "unread. Put the text in a user message" in raised.value.message
    assert ("at the start" in raised.value.message) is not is_at_the_start
