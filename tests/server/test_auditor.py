"""What the auditor does about each reply's usage, with an endpoint that counts words."""

import asyncio
import json
from dataclasses import replace

import pytest

from admission.core.count import NO_SLACK, Basis, Count
from admission.core.doubt import Doubt
from admission.core.endpoint import Cuts
from admission.core.errors import Code, Refusal, invalid
from admission.core.verdict import Verdict
from admission.runtime import logs
from admission.server.auditor import Auditor
from admission.server.exchange import Exchange
from admission.server.metrics import Metrics
from tests.support.wordcounting import WordEndpoint, chat_of, request_of

BY_THE_SERVER = Count.of([50], Basis.SERVER)
LOCAL = Count.of([50], Basis.TRUSTED)
WITH_A_MARGIN = replace(Count.of([50], Basis.ESTIMATE), margin=8)


class Audit:
    """One reply under audit. It also stands for the server's counter and for the watch."""

    def __init__(self, gate, count, usage, true_size, cuts):
        self.endpoint = WordEndpoint(cuts)
        self.route = self.endpoint.route(counter=self)
        self.charges = []
        self.request = request_of(chat_of(true_size), charge=self.charges.append)
        self.exchange = Exchange(None, self.route.api, "id", is_shadowed=False, usage=usage)
        self.exchange.verdict = Verdict(count=count)
        self.metrics = Metrics()
        self.auditor = Auditor(gate, self.metrics)
        self.given_up = []
        self.doubts = 0
        gate.watch.doubt = self.doubt

    def give_up_local(self, why):
        self.given_up.append(why)

    def doubt(self):
        self.doubts += 1

    @property
    def mismatches(self):
        labels = {"route": self.route.api.name}
        return self.metrics.registry.get_sample_value("admission_count_mismatches_total", labels)

    async def refusal(self):
        try:
            await self.auditor.before_passing(self.exchange, self.route, self.request, b"reply")
        except Refusal as refusal:
            return refusal
        return None

    async def after_passing(self, times=1):
        before = asyncio.all_tasks()
        for _ in range(times):
            self.auditor.after_passing(self.exchange, self.route, self.request)
        await asyncio.gather(*(asyncio.all_tasks() - before))


@pytest.fixture
def audit(gate_with):
    async def audit(count, usage, *flags, true_size=50, cuts=Cuts.ON_A_SWITCH):
        return Audit(await gate_with(*flags), count, usage, true_size, cuts)

    return audit


@pytest.mark.parametrize(
    ("usage", "cuts", "flags", "is_withheld", "mismatches"),
    [
        (50, Cuts.UNASKED, (), False, 0),
        (None, Cuts.UNASKED, (), False, 0),
        (49, Cuts.ON_A_SWITCH, (), True, 1),
        (51, Cuts.ON_A_SWITCH, (), False, 1),
        (51, Cuts.UNASKED, (), True, 1),
        (49, Cuts.UNASKED, ("--on-count-mismatch", "warn"), False, 1),
    ],
)
async def test_an_answer_is_withheld_where_its_usage_suggests_a_cut(
    audit, usage, cuts, flags, is_withheld, mismatches
):
    case = await audit(BY_THE_SERVER, usage, *flags, cuts=cuts)
    refusal = await case.refusal()
    assert (bool(refusal), case.mismatches, case.given_up) == (is_withheld, mismatches, [])
    if is_withheld:
        assert f"reported {usage} tokens for a request counted at 50" in refusal.message


async def test_a_mismatch_is_logged_with_both_figures(audit, monkeypatch):
    lines = []
    monkeypatch.setattr(logs.sink, "write", lines.append)
    await (await audit(BY_THE_SERVER, 49)).after_passing()
    (line,) = map(json.loads, lines)
    expected = {"level": "warning", "event": "count_mismatch", "counted": 50, "billed": 49}
    assert line == {"time": line["time"], "id": "id", **expected}


async def test_a_request_that_was_shadowed_is_expected_to_differ(audit):
    case = await audit(BY_THE_SERVER, 49)
    case.exchange.verdict = Verdict(invalid("It would be cut."), BY_THE_SERVER)
    await case.after_passing()
    assert case.mismatches == 0


async def test_the_endpoint_may_find_a_cut_that_the_usage_hides(audit):
    def check_reply(count, payload):
        raise invalid(f"{count.total} {payload.decode()}")

    case = await audit(BY_THE_SERVER, 50)
    case.endpoint.check_reply = check_reply
    assert (await case.refusal()).message == "50 reply"


async def test_an_answer_is_kept_where_only_the_local_count_was_wrong(audit):
    case = await audit(LOCAL, 40, true_size=40)
    assert await case.refusal() is None
    assert case.exchange.count == Count.of([40], Basis.SERVER)
    assert case.given_up == ["it counted 50 tokens where /tokenize gave 40"]


async def test_a_local_count_that_the_server_confirms_stays_in_use(audit):
    case = await audit(LOCAL, 40)
    assert ((await case.refusal()).code, case.given_up) == (Code.COUNT_MISMATCH, [])


async def test_a_prompt_that_proves_too_long_on_a_recount_is_refused_for_that(audit):
    case = await audit(LOCAL, 120, true_size=120)
    assert (await case.refusal()).code is Code.CONTEXT_LENGTH_EXCEEDED


async def test_a_recount_that_fails_says_nothing_of_the_tokenizer(audit):
    case = await audit(LOCAL, 40)
    case.endpoint.faults = {"count": Refusal(Code.COUNT_FAILED, "down")}
    assert ((await case.refusal()).code, case.given_up) == (Code.COUNT_FAILED, [])


@pytest.mark.parametrize(("usage", "is_given_up"), [(51, True), (49, False)])
async def test_where_the_server_cannot_count_only_higher_usage_disproves_the_tokenizer(
    audit, usage, is_given_up
):
    case = await audit(WITH_A_MARGIN, usage)
    await case.after_passing()
    expected = ["it counted 50 tokens where the server reported 51"] if is_given_up else []
    assert (case.given_up, case.doubts) == (expected, len(expected))


async def test_replies_that_have_gone_are_recounted_one_at_a_time_and_charged_to_nobody(audit):
    case = await audit(LOCAL, 40, true_size=40)
    await case.after_passing(times=3)
    assert (case.mismatches, len(case.given_up), case.charges) == (3, 1, [])
    await case.after_passing()
    assert len(case.given_up) == 2


async def test_a_server_with_no_counter_has_nothing_to_give_up(audit):
    case = await audit(LOCAL, 40, true_size=40)
    case.route = case.endpoint.route()
    assert (await case.refusal()).code is Code.COUNT_MISMATCH


async def test_usage_of_nothing_is_reported_as_that(audit):
    assert "reported 0 tokens" in (await (await audit(BY_THE_SERVER, 0)).refusal()).message


async def test_with_the_body_gone_the_usage_decides_against_a_local_count(audit):
    case = await audit(LOCAL, 40)
    case.request = replace(case.request, body=b"")
    assert (await case.refusal()).code is Code.COUNT_MISMATCH
    assert case.given_up == ["it counted 50 tokens where the server reported 40"]


@pytest.mark.parametrize(
    ("count", "usage", "is_confirmed", "is_disproved"),
    [(BY_THE_SERVER, 50, True, False), (BY_THE_SERVER, 49, False, True), (LOCAL, 49, False, False)],
)
async def test_the_usage_confirms_a_form_or_puts_its_api_in_doubt(
    audit, count, usage, is_confirmed, is_disproved
):
    case = await audit(replace(count, doubted_form="a form"), usage)
    identity = case.endpoint.identity
    case.exchange.verdict = replace(case.exchange.verdict, identity=identity)
    await case.after_passing()
    confirmations = identity.confirmations
    assert confirmations.settle(count, Doubt("a form", NO_SLACK)).exact is is_confirmed
    assert (case.route.api.name in confirmations.disproved_apis) is is_disproved
