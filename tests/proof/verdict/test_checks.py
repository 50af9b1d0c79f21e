"""Each check, each row and each remark, on ledgers that were made for it."""

import json
import random
from dataclasses import astuple, replace

import pytest

from admission.proof.verdict import terminal
from admission.proof.verdict.page import page
from admission.proof.verdict.rows import compare
from tests.support.ledgers import Data, Leg, ledger_of, report_on

A, B, C, D = (random.Random(seed).randbytes(60).hex() for seed in range(4))
STOPPED = {"stopped": [0], "stopped_by": "client"}


@pytest.fixture
def data_of(tmp_path):
    return lambda *rows, name="data", **flags: Data(tmp_path / f"{name}.jsonl", rows, **flags)


@pytest.fixture
def data(data_of):
    return data_of({"id": "a", "q": A}, {"id": "b", "q": B}, fields=["q"])


def check(report, name):
    (found,) = (candidate for candidate in report.checks if candidate.name == name)
    return f"{found.status}: {found.sentence}"


def fates(report):
    return {row.id: row.outcome for row in report.comparison.rows}


def test_a_whole_run_passes_every_check(data):
    report = report_on(Leg(data).send(A).send("Read:", B).finish())
    assert list(map(tuple, report.checks)) == [
        ("ledger", "passed", "No line of the ledger is missing."),
        ("finished", "passed", "The proxy closed its ledger."),
        ("models", "passed", "This verdict is for `m`."),
        ("prompts", "passed", "The server read 2 of 2 distinct prompts whole."),
        (
            "records",
            "passed",
            "2 of 2 records arrived whole, which proves `q`. "
            "Any text around that was not compared.",
        ),
        ("answers", "passed", "No answer stopped at a limit that the client did not set."),
    ]
    assert report.verdict == "This run was whole: the server read 2 of 2 records whole."
    assert list(map(astuple, report.comparison.rows)) == [
        ("m", "a", "whole", None, 1, 1, 0, 0),
        ("m", "b", "whole", None, 2, 1, 0, 0),
    ]


def test_the_three_outputs_show_the_same_checks(data):
    report = report_on(Leg(data).send(A).finish())
    shown = report.as_json({})["checks"]
    expected = [(name, status) for name, status, _ in report.checks]
    assert [(entry["name"], entry["status"]) for entry in shown] == expected
    for name, status, sentence in report.checks:
        assert f"{status:<13}{name:<10}{sentence}" in terminal.lines(report)
        assert f'"{status}">{status.replace("_", " ")}<th>{name}<td>' in page(report, {})
    assert report.verdict == "This run was not whole: it failed the check `records`."


def test_an_empty_ledger_fails_once():
    report = report_on(Leg().finish())
    assert check(report, "models") == "failed: The ledger holds no request."
    assert check(report, "prompts") == "not_checked: No prompt came."
    assert check(report, "answers") == "not_checked: No answer was generated."
    assert check(report, "records") == (
        "not_checked: Cuts made by the client were not looked for; give --against."
    )


def test_a_missing_line_fails():
    leg = Leg().send(A).send(B).finish()
    del leg.lines[2]
    assert check(report_on(leg), "ledger") == f"failed: Run {leg.name} lacks 1 of its 2 results."


def test_a_killed_run_is_never_whole_and_a_serving_proxy_is_judged_so_far(data):
    for leg in Leg(data).send(A).send(B), Leg(data).send(A).send(B).close():
        killed = f"failed: Run {leg.name} was killed, or is still going."
        assert check(report_on(leg), "finished") == killed
        assert check(report_on(leg, against=data), "finished") == killed
    serving = report_on(Leg(serving=True).send(A))
    assert serving.is_whole
    assert check(serving, "finished") == (
        "not_checked: The ledger is open, so it is judged as far as it goes."
    )


def test_a_killed_run_and_its_resumption_are_whole_by_their_records(data):
    killed = Leg(data).send(A).send(B, how="in flight")
    report = report_on(killed, Leg(data).send(B).finish())
    assert report.is_whole
    assert check(report, "finished") == (
        f"not_checked: Run {killed.name} was killed, so the records alone decide."
    )
    assert not report_on(Leg().send(A), Leg().send(B).finish()).is_whole


def test_shards_are_joined_with_the_right_totals(data_of, data):
    first = data_of({"q": A}, {"q": B}, name="first", fields=["q"])
    second = data_of({"q": C}, name="second", fields=["q"])
    report = report_on(Leg(first).send(A).send(B).finish(), Leg(second).send(C).finish())
    assert fates(report) == {"first:1": "whole", "first:2": "whole", "second:1": "whole"}
    assert report.summary == "the server read 3 of 3 records whole"
    assert sorted(report.comparison.digests) == [first.name, second.name]
    assert len(report.each_run) == 2
    assert report_on(Leg(data).send(A).finish(), Leg(data).send(B).finish()).comparison.records == 2


@pytest.mark.parametrize(
    ("how", "alone", "in_a_union"),
    [
        ("answered", True, True),
        ("timed out", True, True),
        ("unread", True, True),
        ("refused", False, True),
        ("mismatched", False, False),
    ],
)
def test_what_may_become_of_a_warm_up(data, how, alone, in_a_union):
    leg = Leg(data).send("Hi", how=how, stopped=[0], stopped_by="server").send(A).send(B).finish()
    assert report_on(leg).is_whole == alone
    assert report_on(leg, Leg(data).finish()).is_whole == in_a_union
    assert report_on(leg).comparison.unmatched_prompts == 1


def test_the_prompts_check_says_what_became_of_the_others(data):
    leg = Leg().send(A).send(B, how="refused").send(C, how="timed out").send(D, how="unconfirmed")
    assert check(report_on(leg.finish()), "prompts") == (
        "failed: The server read 1 of 4 distinct prompts whole, with 1 refused, 1 never answered "
        "and 1 answered on an inexact count, with no usage to confirm it."
    )
    leg = Leg(data).send(A).send(B).send(C, how="timed out").finish()
    assert check(report_on(leg), "prompts") == (
        "passed: The server read 2 of 3 distinct prompts whole, and the others belong to no record."
    )


def test_each_model_must_be_whole_unless_some_are_named(data):
    leg = Leg(data).send(A).send(B).send(A, model="n").send(B[:70], model="n").finish()
    report = report_on(leg)
    assert check(report, "models") == (
        "passed: Each of `m` and `n` must be whole, unless --model names those under test."
    )
    assert check(report, "records") == (
        "failed: 1 of 2 records arrived whole: 1 arrived in part for `n`."
    )
    assert "  b, for n: arrived in part (58%)" in terminal.lines(report)
    assert report_on(leg, models=["m"]).is_whole
    assert check(report_on(leg, models=["n", "m"]), "models") == (
        "passed: This verdict is for `n` and `m`."
    )


def test_the_models_that_run_was_given_stand_in_a_later_report(data):
    leg = Leg(data).send(A).send(B).send(A, model="judge", how="refused").finish(under_test=["m"])
    assert report_on(leg).is_whole
    assert report_on(leg).refusals == []
    assert not report_on(leg, models=["judge"]).is_whole


def test_a_judge_does_not_vouch_for_a_model_that_went_around_the_proxy(data):
    def graded():
        return (
            Leg(data)
            .send(A, model="judge")
            .send(B, model="judge")
            .send(C, how="unread", model=None)
        )

    bypassed = "failed: No request for `m` came through, only for `judge`."
    assert check(report_on(graded().finish(), models=["m"]), "models") == bypassed
    assert check(report_on(graded().finish(expected=["m"])), "models") == bypassed


def test_a_model_that_the_server_lacks_is_named(data):
    leg = Leg(data).send(A).send(B).send(A, model="gpt-x", how="not found").finish()
    lacking = "The server has no model `gpt-x`, and a hosted judge needs its own address."
    assert check(report_on(leg), "models") == f"failed: {lacking}"
    assert report_on(leg, models=["m"]).warnings == [lacking]
    pulled_later = Leg().send(A, how="not found").send(A).finish()
    assert report_on(pulled_later).is_whole


def test_requests_that_name_no_model(data):
    report = report_on(Leg(data).send(A, model=None).send(B, model=None).finish(), models=["m"])
    assert report.is_whole
    assert check(report, "models") == (
        "not_checked: The ledger names no model, so all are taken for one."
    )
    assert report_on(Leg(data).send(A, model=None).send(B).finish()).is_whole
    unread = Leg().send(A).send(A, model="n").send(B, model=None, how="unread").finish()
    assert not report_on(unread).is_whole


@pytest.mark.parametrize("owner", ["proxy", "server"])
def test_an_answer_that_stops_at_a_limit_which_the_client_did_not_set_fails(data, owner):
    report = report_on(Leg(data).send(A).send(B, stopped=[0], stopped_by=owner).finish())
    assert check(report, "answers") == (
        "failed: 1 answer stopped at a limit that the client did not set, "
        "so set `max_tokens`, or leave more room."
    )
    assert [row.stopped_unasked for row in report.comparison.rows] == [0, 1]
    assert "  b: 1 answer stopped short" in terminal.lines(report)


def test_the_verdict_remarks_on_stops_lost_epochs_and_the_commands_status(data_of):
    data = data_of({"q": A}, {"q": B}, {"q": C}, fields=["q"])
    leg = (
        Leg(data).send(A, answers=2, stopped=[0, 1], stopped_by="client").send(B).send(B, **STOPPED)
    )
    report = report_on(leg.send(C).send(C, how="timed out").finish(status=100))
    assert report.verdict == (
        "This run was whole: the server read 3 of 3 records whole. "
        "3 of 5 answers stopped at the client's own output limit. "
        "1 record had fewer answers than the rest. "
        "1 attempt failed on prompts that were answered another time; "
        "a lost epoch cannot be told from a retry. "
        "Apart from the proof, eval exited 100."
    )
    assert [row.stopped_by_client for row in report.comparison.rows] == [2, 1, 0]


def test_each_fate_is_told_apart(data_of):
    texts = {"cut": A, "refused": B, "lost": C, "unsent": D, "short": "Why?", "found": "How?"}
    data = data_of(*({"id": name, "q": text} for name, text in texts.items()), fields=["q"])
    leg = Leg(data).send(A[:60], how="refused").send(B, how="refused").send(C, how="timed out")
    report = report_on(leg.send("How?").finish())
    assert fates(report) == {
        "cut": "partial",
        "refused": "refused",
        "lost": "spoilt",
        "unsent": "unsent",
        "short": "too_short",
        "found": "whole",
    }
    assert [row.tokens for row in report.comparison.rows] == [1, 1, 1, None, None, 1]
    assert check(report, "records") == (
        "failed: 1 of 6 records arrived whole: 1 arrived in part, 1 refused, "
        "1 sent, but not read whole, 1 never sent and 1 too short to tell."
    )


def test_whole_prompts_are_matched_by_their_fingerprints(data_of):
    rows = {"q": A}, {"q": B}, {"q": C}, {"other": D}
    data = data_of(*rows, template="Read: {q}")
    report = report_on(
        Leg(data).send(f"Read: {A}").send(B).send(f"Read: {C}", how="refused").finish()
    )
    assert fates(report) == {1: "whole", 2: "absent", 3: "refused", 4: "unreadable"}
    one_record = data_of({"q": A}, template="Read: {q}")
    assert check(report_on(Leg(one_record).send(f"Read: {A}").finish()), "records") == (
        "passed: 1 of 1 record arrived whole, with all that their prompts hold."
    )


@pytest.mark.parametrize(
    ("flags", "fate"), [({"fields": ["q"]}, "unsent"), ({"template": "{q}"}, "absent")]
)
def test_equal_records_need_a_reading_each(data_of, flags, fate):
    data = data_of({"q": A}, {"q": A}, {"q": A}, **flags)
    report = report_on(Leg(data).send(A).send(A, **STOPPED).finish())
    assert fates(report) == {1: "whole", 2: "whole", 3: fate}
    assert [astuple(row)[-3:] for row in report.comparison.rows] == [(1, 1, 0)] * 3


def test_data_that_could_not_be_read_fails():
    leg = Leg().send(A).finish()
    leg.lines[-1]["data"] = []
    assert (
        check(report_on(leg), "records") == "failed: The run could not be compared with its data."
    )


def test_each_turn_may_arrive_in_a_prompt_of_its_own(data_of):
    data = data_of({"turns": [A, B]}, {"turns": [C, D]}, fields=["turns"])
    report = report_on(Leg(data).send(A).send(A, "Yes.", B).send(C).finish())
    assert [(row.outcome, row.share, row.answers) for row in report.comparison.rows] == [
        ("whole", None, 2),
        ("partial", 0.5, 1),
    ]
    assert report_on(Leg(data).send(A).send(B).send(C).send(D).finish()).is_whole


def test_named_fields_must_stand_in_one_prompt(data_of):
    data = data_of({"context": A, "q": B}, fields=["context", "q"])
    assert fates(report_on(Leg(data).send(A).send(B).finish())) == {1: "partial"}


def test_a_long_field_that_was_not_named_is_cut_if_it_arrives_in_part(data_of):
    data = data_of({"context": A, "q": B}, {"context": C, "q": D}, fields=["q"])
    never_sent = report_on(Leg(data).send(B).send(D).finish())
    assert (never_sent.is_whole, never_sent.comparison.fields) == (True, {"q"})
    assert fates(report_on(Leg(data).send(A[:60], B).send(D).finish())) == {
        1: "partial",
        2: "whole",
    }
    assert fates(report_on(Leg(data).send(A, B).send(D).finish())) == {1: "whole", 2: "partial"}
    assert report_on(Leg(data).send(A, B).send(C, D).finish()).comparison.fields == {"context", "q"}


def test_with_no_flag_the_fields_that_the_run_sends_are_found_out(data_of):
    rows = [
        {"q": text, "hint": text[::-1][:12], "label": "a", "why": "no" + text[::2]}
        for text in (A, B, C, D)
    ]
    data = data_of(*rows)

    def report_with_hints(count):
        leg = Leg(data)
        for number, row in enumerate(rows):
            leg.send(row["q"], "a", row["hint"] if number < count else "")
        return report_on(leg.finish())

    assert report_with_hints(4).comparison.fields == {"q", "hint"}
    assert "which proves `hint` and `q`" in check(report_with_hints(4), "records")
    assert list(fates(report_with_hints(2)).values()) == ["whole", "whole", "partial", "partial"]
    assert report_with_hints(1).is_whole  # one such short text may be there by chance


@pytest.mark.parametrize("ascii_only", [True, False])
def test_an_object_is_found_in_a_json_string(data_of, ascii_only):
    record = {"note": f'"{A}"\nMön 🙂 \\frac{{1}}{{2}}\t{B}', "urgent": True}
    data = data_of({"record": record}, fields=["record"])
    assert report_on(Leg(data).send(json.dumps(record, ensure_ascii=ascii_only)).finish()).is_whole


def test_a_document_that_is_embedded_in_chunks_is_not_checked(data_of):
    data = data_of({"text": A + B + C}, fields=["text"])

    def sent(*chunks, route="/v1/embeddings"):
        leg = Leg(data)
        for chunk in chunks:
            leg.send(chunk, route=route)
        return report_on(leg.finish())

    assert check(sent(A, B, C), "records") == (
        "not_checked: 0 of 1 record arrived whole, and the others were embedded in chunks, "
        "of which only the first and the last are found."
    )
    assert fates(sent(A, B)) == {1: "partial"}
    assert fates(sent(A, B, C, route="/v1/completions")) == {1: "partial"}


def test_the_terminal_lists_at_most_twenty_records_and_no_empty_bin(data_of):
    data = data_of(*({"q": f"{number} {A}"} for number in range(25)), template="{q}")
    lines = terminal.lines(report_on(Leg(data).send("Hi").send("a " * 100).finish()))
    assert sum("never sent whole" in line for line in lines if line.startswith("  ")) == 20
    assert "  and 5 more, which --html and --json list" in lines
    assert sum("up to" in line for line in lines) == 2


def test_samples_that_name_a_model_are_due_from_that_model_alone(data_of):
    ledger = ledger_of(Leg().send(A, model="m").send(B, model="n").send(C, model="n").finish())

    def samples(text, model, full_size):
        (data_set,) = data_of({"q": text}, name=model, template="{q}").read_for(ledger)
        return replace(data_set, model=model, full_size=full_size)

    data_sets = [samples(D, "not under test", 9), samples(A, "m", 3), samples(B, "n", 5)]
    comparison = compare(ledger, data_sets, ["n", "m"])
    assert [(row.model, row.outcome) for row in comparison.rows] == [("m", "whole"), ("n", "whole")]
    assert (comparison.left_out_records, comparison.unmatched_prompts) == (6, 1)
    assert comparison.digests == {data_set.name: data_set.sha256 for data_set in data_sets[1:]}
