"""Each refusal's code, status and words."""

import pytest

from admission.core import errors
from admission.core.errors import Code, Excess, Refusal, invalid, uncountable

NAMES = {"messages": "input", "effort": "reasoning.effort"}


def test_the_status():
    def status(refusal):
        return refusal.status(too_long=499, invalid=498)

    assert status(errors.overflow(9, errors.Excess(1, ""), None)) == 499
    assert status(invalid("")) == 498
    assert status(Refusal(Code.INVALID_REQUEST, "", server_status=404)) == 404
    assert status(uncountable("a", "")) == 422
    assert status(errors.not_ready("")) == 503


@pytest.mark.parametrize(
    ("make", "arguments", "code", "message"),
    [
        (uncountable, ["a", "why"], Code.UNCOUNTABLE, "`a` cannot be counted: why."),
        (errors.count_failed, ["why"], Code.COUNT_FAILED, "could not count the prompt: why"),
        (errors.not_ready, ["why"], Code.NOT_READY, "why"),
        (
            errors.count_mismatch,
            [9, 4],
            Code.COUNT_MISMATCH,
            "the server reported 4 tokens for a request counted at 9, so it may not have read all "
            "of it; its answer is withheld (--on-count-mismatch)",
        ),
        (
            errors.not_guarded,
            ["/" * 300],
            Code.ROUTE_NOT_GUARDED,
            "The proxy does not count what is sent to this route, so the server could trim it "
            f"unseen. To forward it all the same, start the proxy with --pass {'/' * 200}",
        ),
        (
            errors.overflow,
            [9, Excess(1, "it has 10"), "a"],
            Code.CONTEXT_LENGTH_EXCEEDED,
            "This model's maximum context length is 9 tokens, and the prompt is too long: it has "
            "10, so it exceeds the context window. Please reduce the length of the input.",
        ),
    ],
)
def test_the_words(make, arguments, code, message):
    refusal = make(*arguments)
    assert (refusal.code, refusal.message, str(refusal)) == (code, message, message)


def test_an_overflow_keeps_its_figures_and_ends_with_its_advice():
    refusal = errors.overflow(9, errors.Excess(1, "it has 10", "Do this."), "a")
    assert (refusal.param, refusal.limit) == ("a", 9)
    assert refusal.excess == Excess(1, "it has 10", "Do this.")
    assert refusal.message.endswith("of the input. Do this.")


@pytest.mark.parametrize(
    ("error", "restated"),
    [
        (("`messages` is bad", "messages"), ("`input` is bad", "input")),
        (("body.messages.0 is bad", "messages[0].role"), ("body.input.0 is bad", "input")),
        (("'effort'", "effort.x"), ("'reasoning.effort'", "reasoning.effort")),
        (("two messages, `messages_2`", "other"), ("two messages, `messages_2`", "other")),
        (("bad", None), ("bad", None)),
    ],
)
def test_an_error_about_a_restated_request_names_the_clients_own_fields(error, restated):
    refusal = invalid(*error).in_the_clients_terms(NAMES)
    assert ((refusal.message, refusal.param), refusal.server_body) == (restated, None)


def test_only_an_error_about_a_requests_form_is_restated():
    assert uncountable("messages", "why").in_the_clients_terms(NAMES).param == "input"
    unread = Refusal(Code.TRUNCATION_REFUSED, "", param="messages")
    assert unread.in_the_clients_terms(NAMES).param == "messages"


def test_the_servers_own_error_is_restated_too():
    body = {"error": {"message": "`messages` is bad", "param": "messages", "code": 400}}
    refusal = Refusal(Code.INVALID_REQUEST, "`messages` is bad", server_body=body)
    assert refusal.in_the_clients_terms(None).server_body == body
    assert refusal.in_the_clients_terms(NAMES).server_body == {
        "error": {"message": "`input` is bad", "param": "input", "code": 400}
    }


def test_a_detached_refusal_holds_no_frame():
    try:
        try:
            raise ValueError
        except ValueError:
            raise invalid("bad") from None
    except Refusal as raised:
        refusal = raised.detached()
    assert (refusal.__traceback__, refusal.__context__) == (None, None)
