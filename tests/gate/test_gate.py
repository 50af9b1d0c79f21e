"""The gate's own logic, with an endpoint that counts words and no server."""

import json
from dataclasses import replace

import pytest

from admission.apis.common import HELPERS, MESSAGES
from admission.apis.fingerprint import fingerprints, of_bytes
from admission.core import jsonbody
from admission.core.count import Basis, Count, Slack
from admission.core.doubt import Doubt
from admission.core.endpoint import Cuts, PendingCount
from admission.core.errors import Code, Refusal, count_failed, invalid, not_ready
from admission.core.inputs import Truncation
from admission.core.job import Caller
from admission.core.limits import UNLIMITED, InputLimit, Window
from admission.core.output import OutputAsk
from admission.core.server import rows
from admission.core.states import Lost
from admission.core.unread import Place
from admission.core.verdict import Verdict
from admission.counting.calls import TooLongToCount
from tests.support.wordcounting import PENDING_WEIGHT, WordEndpoint, chat_of, request_of


@pytest.fixture
def endpoint():
    return WordEndpoint()


@pytest.fixture
def judge(gate_with, endpoint):
    async def judge(body, *flags, route=None, **request):
        gate = await gate_with(*flags)
        return await gate.verdict_on(route or endpoint.route(), request_of(body, **request))

    return judge


def counted(*lengths):
    return Count.of(lengths, Basis.SERVER)


async def test_what_fits_is_admitted_as_it_came(judge, endpoint):
    endpoint.measured = {"answer": b"{}", "window": Window(100, advice=str)}
    verdict = await judge(chat_of(99, model="m"))
    assert replace(verdict, scope=None) == Verdict(
        count=counted(99), identity=endpoint.identity, answer=b"{}"
    )
    assert (verdict.scope.model, verdict.scope.limit) == ("m", 100)
    assert verdict.scope.advice(200) == "200"


async def test_a_refusal_keeps_its_count_and_holds_no_frame(judge):
    verdict = await judge(chat_of(51), "--cap", 50)
    assert (verdict.refusal.code, verdict.refusal.param) == (
        Code.CONTEXT_LENGTH_EXCEEDED,
        "messages",
    )
    assert (verdict.count, verdict.scope.limit, verdict.identity) == (counted(51), 50, None)
    assert verdict.refusal.__traceback__ is None


async def test_a_clients_own_cap_replaces_the_proxys(judge, endpoint):
    assert (await judge(chat_of(51), "--cap", 50, cap=60)).refusal is None
    assert endpoint.callers["count"][0].cap == 60


@pytest.mark.parametrize(
    ("measured", "why"),
    [({}, "the server stopped counting at 9 tokens"), ({"why_stopped": "it tired"}, "it tired")],
)
async def test_a_lower_bound_is_never_admitted(judge, endpoint, measured, why):
    endpoint.measured = {"count": Count.lower_bound(10), **measured}
    refusal = (await judge(chat_of())).refusal
    assert refusal.message == f"`messages` cannot be counted: {why}."


async def test_the_servers_own_rule_comes_before_the_length(judge, endpoint):
    endpoint.measured = {"refusal": invalid("It would cut.")}
    assert (await judge(chat_of(500))).refusal.message == "It would cut."


@pytest.mark.parametrize(
    ("lengths", "job", "measured", "subject"),
    [
        ((500,), {}, {}, "it has 500"),
        ((1, 500), {}, {}, "`messages[1]` has 500"),
        ((1, 500), {"total_cap_param": "questions"}, {}, "it has 500"),
        ((1, 500), {}, {"name_of_longest": "query"}, "`query` has 500"),
    ],
)
async def test_the_longest_of_several_prompts_is_named(
    judge, endpoint, lengths, job, measured, subject
):
    endpoint.job = job
    endpoint.measured = {"count": counted(*lengths), **measured}
    assert (await judge(chat_of())).refusal.excess.detail.startswith(subject)


async def test_the_total_cap_binds_only_a_job_that_names_a_field_for_it(judge, endpoint):
    endpoint.measured = {"count": counted(60, 60)}
    assert (await judge(chat_of(), "--total-cap", 119)).refusal is None
    endpoint.job = {"total_cap_param": "questions"}
    refusal = (await judge(chat_of(), "--total-cap", 119)).refusal
    assert (refusal.param, refusal.over) == ("questions", 1)


@pytest.mark.parametrize(
    ("job", "needed"),
    [({}, 107), ({"output": None, "generates_one_token": True}, 101), ({"output": None}, None)],
)
async def test_a_prompt_leaves_room_for_whatever_is_generated(judge, endpoint, job, needed):
    endpoint.job = job
    endpoint.measured = {"window": Window(100, advice=str)}
    refusal = (await judge(chat_of(100, max_tokens=7))).refusal
    assert (refusal and int(refusal.excess.advice)) == needed


async def test_slack_makes_the_count_an_estimate(judge, endpoint):
    endpoint.job = {"slack": Slack(1, 2)}
    assert (await judge(chat_of(10))).count.usage_range == range(9, 13)


async def test_on_a_server_that_slides_a_limit_is_written(judge, endpoint):
    endpoint.cuts = Cuts.UNASKED | Cuts.BY_SLIDING
    verdict = await judge(chat_of(60), content_type="a/b")
    assert json.loads(verdict.changed_body) == chat_of(60, max_tokens=40)
    assert (verdict.output, verdict.rewrote, verdict.may_cut) == ((40, "filled"), (), True)
    assert endpoint.content_types == ["a/b", "application/json", "a/b"]


async def test_the_limit_is_written_where_the_measurement_says_the_server_reads_it(judge, endpoint):
    endpoint.measured = {"output": OutputAsk("newer", 5, fields=("older",), misplaced=True)}
    assert json.loads((await judge(chat_of())).changed_body) == chat_of(older=5)


@pytest.mark.parametrize(
    ("cuts", "may_cut"), [(Cuts.NEVER, False), (Cuts.ON_A_SWITCH, True), (Cuts.UNASKED, True)]
)
async def test_switches_are_turned_off_and_named(judge, endpoint, cuts, may_cut):
    endpoint.cuts = cuts
    assert (await judge(chat_of())).may_cut == (cuts is Cuts.UNASKED)
    endpoint.job = {"switches_to_disable": {"keep": None, "cut": False}}
    verdict = await judge(chat_of(keep=5, cut=True))
    assert json.loads(verdict.changed_body) == chat_of(cut=False)
    assert (verdict.rewrote, verdict.may_cut) == (("keep", "cut"), may_cut)


@pytest.mark.parametrize(
    ("ask", "flags", "kept"),
    [
        (OutputAsk("max_tokens", 30, unset_means=16), (), 69),
        (OutputAsk("max_tokens", None, unset_means=16), (), 83),
        (OutputAsk("max_tokens", None), (), None),
        (None, (), None),
        (OutputAsk("max_tokens", None, unset_means=16), ("--default-max-tokens", 1), None),
    ],
)
async def test_a_switch_that_makes_room_for_the_output_goes_by_the_limit_in_force(
    judge, endpoint, ask, flags, kept
):
    endpoint.job = {"output": ask, "truncation": Truncation("switch", -1)}
    window = Window(200, InputLimit(99, "the input limit"), cuts_for_output=True)
    if flags:
        window = Window(100, cuts_for_output=True)  # the limit of 1 then just fits
    endpoint.measured = {"window": window, "count": counted(1, 99)}
    refusal = (await judge(chat_of(), *flags)).refusal
    if kept is None:
        assert refusal is None
    else:
        assert f"keep only {kept} of the 99 tokens of `messages[1]`" in refusal.message


async def test_unread_text_is_refused_unless_it_is_allowed(judge, endpoint):
    endpoint.unread_roles = ("system",)
    refused = await judge(chat_of(before=["system"]))
    assert (refused.refusal.param, refused.unread) == ("messages[0]", (Place.SYSTEM,))
    assert refused.count == counted(3)
    admitted = await judge(chat_of(before=["system"]), "--allow-unread", "system")
    assert (admitted.refusal, admitted.unread) == (None, (Place.SYSTEM,))


async def test_a_skeleton_is_rendered_once_for_each_api_model_and_template(judge, endpoint):
    async def renderings_after(body):
        await judge(body)
        return len(endpoint.callers["show"])

    assert await renderings_after(chat_of(3, model="a")) == 1
    assert await renderings_after(chat_of(9, model="a")) == 1
    assert await renderings_after(chat_of(3, model="b")) == 2
    endpoint.measured = {"template": "another"}
    assert await renderings_after(chat_of(3, model="a")) == 3
    endpoint.api = replace(endpoint.api, name="/another")
    assert await renderings_after(chat_of(3, model="a")) == 4
    endpoint.identity.forget()
    assert await renderings_after(chat_of(3, model="a")) == 5


async def test_a_skeleton_is_rendered_as_the_clients_own_request(judge, endpoint):
    await judge(chat_of(model="a"), caller=Caller(headers={"key": "k"}))
    (caller,) = endpoint.callers["show"]
    assert (caller.model, caller.is_client, caller.headers) == ("a", True, {"key": "k"})
    assert caller.size == len(jsonbody.encode(chat_of(model="a")).replace(b"a a a ", b"zq0qz"))


async def test_no_skeleton_is_rendered_where_no_text_could_be_left_out(judge, endpoint):
    await judge(chat_of(0))
    endpoint.needs_skeletons = False
    await judge(chat_of())
    assert (len(endpoint.callers["count"]), endpoint.callers["show"]) == (2, [])


async def test_each_conversation_of_a_batch_is_looked_into(judge, endpoint):
    def read(body):
        return WordEndpoint.read(endpoint, {"messages": body["messages"][0]})

    endpoint.read = read
    endpoint.unread_roles = ("system", "developer")
    chats = chat_of(0), chat_of(before=["system"]), chat_of(before=["developer"])
    verdict = await judge({"messages": [chat["messages"] for chat in chats]})
    assert verdict.unread == (Place.DEVELOPER, Place.SYSTEM)


@pytest.mark.parametrize("fault", [invalid("No."), TooLongToCount(5)])
async def test_a_skeleton_that_is_rejected_lets_nothing_through(judge, endpoint, fault):
    endpoint.faults = {"show": fault}
    assert (await judge(chat_of())).refusal.message == (
        "`messages` cannot be counted: the server does not render a shortened copy, "
        f"so what it reads is unknown ({fault})."
    )


@pytest.mark.parametrize("method", ["prepare", "count", "show"])
async def test_a_servers_failure_at_any_step_is_the_verdict(judge, endpoint, method):
    endpoint.faults = {method: count_failed("it is down")}
    assert (await judge(chat_of())).refusal is endpoint.faults[method]


async def test_an_error_about_a_restated_request_is_in_the_clients_terms(judge, endpoint):
    endpoint.job = {"renamed": {"restated": "own"}}
    endpoint.measured = {"refusal": invalid("`restated` is bad.", "restated")}
    assert (await judge(chat_of())).refusal.param == "own"


@pytest.mark.parametrize(
    ("model", "is_taken"), [("m" * 4096, True), ("m" * 4097, False), (7, False)]
)
async def test_a_model_must_be_a_name(judge, model, is_taken):
    refusal = (await judge(chat_of(model=model))).refusal
    expected = None if is_taken else ("model", "`model` must be the name of a model.")
    assert (refusal and (refusal.param, refusal.message)) == expected


async def test_a_request_with_no_prompt_goes_on_uncounted(judge):
    assert await judge({"messages": []}) == Verdict()


@pytest.mark.parametrize(
    ("flags", "model_len", "needs_true_size", "api_needs_it", "expected"),
    [
        (("--cap", 50, "--total-cap", 70), None, False, False, (50, 70)),
        ((), None, False, False, (32_000, UNLIMITED)),
        ((), 40_000, False, False, (40_000, UNLIMITED)),
        (("--cap", 50), None, False, True, (250_000, 50)),
        ((), 400_000, False, True, (400_000, UNLIMITED)),
        (("--cap", 50), None, True, False, (UNLIMITED, UNLIMITED)),
    ],
)
async def test_how_far_a_count_need_go(
    judge, endpoint, flags, model_len, needs_true_size, api_needs_it, expected
):
    if api_needs_it:
        endpoint.api = MESSAGES
    caller = Caller(needs_true_size=needs_true_size)
    await judge(chat_of(), *flags, route=endpoint.route(model_len=model_len), caller=caller)
    (caller,) = endpoint.callers["count"]
    assert (caller.count_limit, caller.total_count_limit) == expected


async def test_the_endpoint_is_told_whose_request_it_is(judge, endpoint):
    body = jsonbody.encode(chat_of(model="m"))
    await judge(body)
    (preparing,) = endpoint.callers["prepare"]
    (caller,) = endpoint.callers["count"]
    assert preparing.path == caller.path == "/prefix/v1/chat/completions"
    assert (caller.model, caller.is_client, caller.size) == ("m", True, len(body))
    caller.expansion_limit.spend(2**20 + 64 * len(body))
    with pytest.raises(Refusal):
        caller.expansion_limit.spend(1)


@pytest.mark.parametrize("is_counted", [True, False])
@pytest.mark.parametrize("barrier", [None, not_ready("down")])
async def test_the_ledger_gets_fingerprints_whatever_the_verdict(
    gate_with, endpoint, is_counted, barrier
):
    async def parse(body, needs_fingerprints=True):
        return await gate.parse(route, request_of(body, needs_fingerprints=needs_fingerprints))

    gate = await gate_with()
    route = endpoint.route()._replace(barrier=barrier, endpoint=endpoint if is_counted else None)
    parsed = await parse(chat_of())
    assert list(parsed.fingerprints) == fingerprints(chat_of(), ["messages"])
    assert (parsed.refusal, bool(parsed.pending)) == (barrier, is_counted and not barrier)
    assert (await parse(chat_of(), needs_fingerprints=False)).fingerprints == ()
    assert (await parse({"messages": []})).fingerprints == (of_bytes(b'{"messages":[]}'),)

    broken = await parse(b"not JSON")
    assert broken.fingerprints == (of_bytes(b"not JSON"),)
    if barrier or not is_counted:
        assert broken.refusal is barrier
    else:
        assert broken.refusal.code is Code.INVALID_REQUEST


async def test_a_body_that_nobody_needs_is_not_parsed(judge, endpoint):
    await judge(chat_of(), route=endpoint.route()._replace(barrier=not_ready("down")))
    assert (endpoint.content_types, endpoint.callers["prepare"]) == ([], [])


async def test_memory_is_charged_while_it_is_held_and_then_given_back(judge, monkeypatch):
    monkeypatch.setattr(jsonbody, "_FREE_PARSING_BYTES", 0)
    charges = []
    body = jsonbody.encode(chat_of())
    await judge(body, charge=charges.append)
    parsing, _, waiting, _ = charges
    assert charges == [parsing, -parsing, waiting, -waiting]
    assert (parsing, waiting > PENDING_WEIGHT) == (14 * len(body), True)


@pytest.mark.parametrize("charges_taken", [0, 2])
async def test_with_no_memory_left_a_request_is_refused(judge, charges_taken):
    def charge(size):
        if len(charges) == charges_taken:
            raise Refusal(Code.OVERLOADED, "full")
        charges.append(size)

    charges = []
    assert (await judge(chat_of(), charge=charge)).refusal.code is Code.OVERLOADED


AS_SYSTEM = "--developer-as-system"


@pytest.mark.parametrize("field", ["messages", "input"])
async def test_developer_messages_become_system_where_only_that_is_read(judge, endpoint, field):
    endpoint.api = replace(endpoint.api, text_fields=(field,))
    endpoint.unread_roles = ("developer",)
    body = {field: chat_of(before=["developer", "assistant"])["messages"]}
    verdict = await judge(body, AS_SYSTEM, content_type="a/b")
    roles = [message["role"] for message in json.loads(verdict.changed_body)[field]]
    assert (roles, verdict.rewrote) == (["system", "assistant", "user"], ("developer-as-system",))
    assert (verdict.refusal, verdict.count) == (None, counted(5))
    assert endpoint.content_types.count("a/b") == 3


async def test_new_roles_and_a_switch_are_both_written(judge, endpoint):
    endpoint.unread_roles = ("developer",)
    endpoint.job = {"switches_to_disable": {"cut": False}}
    verdict = await judge(chat_of(before=["developer"]), AS_SYSTEM)
    assert verdict.rewrote == ("developer-as-system", "cut")
    assert b'"role":"system"' in verdict.changed_body


@pytest.mark.parametrize(
    ("unread_roles", "flags", "unread"),
    [
        (("developer",), (), (Place.DEVELOPER,)),
        (("developer",), (AS_SYSTEM, "--shadow"), (Place.DEVELOPER,)),
        (("developer", "system"), (AS_SYSTEM,), (Place.DEVELOPER,)),
        ((), (AS_SYSTEM,), ()),
    ],
)
async def test_roles_stay_unless_a_change_is_asked_for_and_helps(
    judge, endpoint, unread_roles, flags, unread
):
    endpoint.unread_roles = unread_roles
    verdict = await judge(chat_of(before=["developer"]), *flags)
    assert (verdict.changed_body, verdict.unread) == (None, unread)


async def test_with_no_developer_message_nothing_is_rendered_before_the_count(judge, endpoint):
    assert (await judge(chat_of(500), AS_SYSTEM)).refusal
    assert len(endpoint.callers["count"]) == 1
    assert await judge({"messages": []}, AS_SYSTEM) == Verdict()
    assert endpoint.callers["show"] == []


async def test_a_recount_asks_the_server_and_judges_only_the_size(gate_with, endpoint):
    async def recount(body):
        return await gate.recount(endpoint.route(), request_of(body, needs_fingerprints=True))

    gate = await gate_with()
    endpoint.unread_roles = ("system",)
    assert await recount(chat_of(99, before=["system"])) == Verdict(count=counted(99))
    assert [caller.may_count_locally for caller in endpoint.callers["count"]] == [False]
    too_long = await recount(chat_of(100))
    assert (too_long.refusal.over, too_long.count) == (1, counted(100))
    assert (await recount(b"not JSON")).refusal.code is Code.INVALID_REQUEST


async def test_a_recount_that_fails_is_a_refusal_with_no_count(gate_with, endpoint):
    async def fail():
        raise count_failed("it is down")

    endpoint.count = lambda job, caller: PendingCount(0, fail)
    verdict = await (await gate_with()).recount(endpoint.route(), request_of(chat_of()))
    assert (verdict.refusal.code, bool(verdict.count)) == (Code.COUNT_FAILED, False)


async def test_the_settings_reach_the_client_and_the_router(gate_with, endpoint):
    flags = "--upstream", "http://127.0.0.1:1", "--upstream-timeout", 7, "--upstream-api-key", "k"
    gate = await gate_with(*flags, "--strict-routes", "--pass", "/open")
    assert (gate.site.client.timeout, gate.site.client.credentials) == (
        7,
        {"Authorization": "Bearer k"},
    )
    gate.watch.apply(endpoint.route(routes=rows(endpoint, *HELPERS)).server)
    assert gate.route("POST", "/v1/chat/completions").endpoint is endpoint
    assert gate.route("POST", "/tokenize").barrier.code is Code.ROUTE_NOT_GUARDED
    assert gate.route("POST", "/open").barrier is None
    assert gate.route("GET", "/page").origin == "http://127.0.0.1:1"
    gate.watch.apply(Lost("it is down"))
    assert gate.route("GET", "/page", has_body=False).barrier is None
    assert gate.route("GET", "/page").barrier.code is Code.NOT_READY


@pytest.mark.parametrize("holder", ["job", "measured"])
async def test_a_count_in_doubt_is_inexact(judge, endpoint, holder):
    setattr(endpoint, holder, {"doubt": Doubt("a form", Slack(below=1, above=2))})
    assert (await judge(chat_of(9))).count.usage_range == range(8, 12)


@pytest.mark.parametrize(
    ("fields", "only_scores"),
    [
        ({"max_tokens": 0, "logprobs": 0}, True),
        ({"max_completion_tokens": 1, "logprobs": True}, True),
        ({"max_tokens": 1, "prompt_logprobs": 1}, True),
        ({"max_tokens": 2, "logprobs": True}, False),
        ({"max_tokens": 1, "logprobs": False}, False),
        ({"max_tokens": 1}, False),
    ],
)
async def test_a_request_that_only_scores_is_told_apart(gate_with, endpoint, fields, only_scores):
    request = request_of(chat_of(**fields), needs_fingerprints=True)
    assert (await (await gate_with()).parse(endpoint.route(), request)).only_scores is only_scores


@pytest.mark.parametrize(
    ("named", "served", "model"), [("m", "ab", "m"), (None, "a", "a"), (None, "ab", None)]
)
async def test_a_request_that_names_no_model_is_for_the_only_one(
    gate_with, endpoint, named, served, model
):
    route = endpoint.route(models=dict.fromkeys(served, 100))
    assert (await (await gate_with()).parse(route, request_of(chat_of(model=named)))).model == model
