"""`report` never says whole on missing evidence."""

import json

import pytest

from admission.apis.decisions import SYSTEM_ONE
from admission.apis.fingerprint import fingerprints
from admission.backends.ollama.table import GENERATE
from tests.proof.ledger.test_ledger import report, report_now
from tests.support.requests import CHAT, DATA, chat, completion

WHOLE = (DATA / "ledger-v3.jsonl").read_text().splitlines(keepends=True)


def test_the_stored_sample_of_version_3_reads_as_it_always_has():
    for against in (), ("--against", DATA / "ledger-v3-data.jsonl", "--field", "turns"):
        found = report_now(DATA / "ledger-v3.jsonl", *against)
        assert (found["ok"], found["whole"], found["models"]) == (True, 3, ["smol"])
        assert found["fields"] == ["context", "turns"]
        assert [(row["id"], row["outcome"], row["answers"]) for row in found["rows"]] == [
            ("pump", "whole", 2),
            ("parcel", "whole", 1),
        ]
        assert (found["hit_output_limit"], found["commands"][0]["status"]) == (1, 0)


def test_the_stored_sample_of_version_2_reads_as_it_always_has():
    for against in (), ("--against", DATA / "ledger-v2-data.jsonl"):
        found = report_now(DATA / "ledger-v2.jsonl", *against)
        assert (found["ok"], found["whole"], found["records"], found["open"]) == (True, 5, 3, False)


@pytest.mark.parametrize(
    "lost", [at for at, line in enumerate(WHOLE) if '"first":false' not in line]
)
def test_the_loss_of_any_line_shows(tmp_path, lost):
    (ledger := tmp_path / "run.jsonl").write_text("".join(WHOLE[:lost] + WHOLE[lost + 1 :]))
    found, kind = report_now(ledger), json.loads(WHOLE[lost])["type"]
    failed = [check["name"] for check in found["checks"] if check["status"] == "failed"]
    assert failed[0] == ("finished" if kind in ("end", "command") else "ledger")


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_request_that_is_gone_with_its_result_is_named(tmp_path, number):
    kept = (line for line in WHOLE if json.loads(line).get("n") != number)
    (ledger := tmp_path / "run.jsonl").write_text("".join(kept))
    assert f"starting with number {number}" in report_now(ledger)["gaps"][0]


def test_a_file_that_is_given_twice_counts_once(tmp_path):
    (data := tmp_path / "data.jsonl").write_text((DATA / "ledger-v2-data.jsonl").read_text() * 2)
    found = report_now(*[DATA / "ledger-v2.jsonl"] * 2, "--against", data)
    assert (found["requests"], len(found["missing"]), found["gaps"]) == (3, 3, [])


async def test_several_runs_are_whole_if_every_record_was_read_whole(serve, vllm, tmp_path):
    ledger, data = tmp_path / "run.jsonl", tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps(chat(text)) for text in ("One.", "Two, three.")))
    for texts in ["One."], ["A warm-up.", "Two, three."]:
        proxy = await serve(vllm, "--ledger", ledger)
        for text in texts:
            await proxy.post(CHAT, chat(text))
    found = await report(ledger, "--against", data)
    assert (found["ok"], found["unmatched"], len(found["runs"])) == (True, 1, 2)


async def test_one_runs_stored_comparison_does_not_vouch_for_another(serve, vllm, tmp_path):
    proxy = await serve(vllm, "--ledger", ledger := tmp_path / "other.jsonl")
    await proxy.post(CHAT, chat())
    found = await report(DATA / "ledger-v2.jsonl", ledger)
    assert (found["records"], "were not looked for" in str(found["checks"])) == (None, True)


def test_a_column_that_only_ollama_would_read_is_no_part_of_a_chat():
    labelled = chat(template="qa_v1", images=["a.png"], context=[1])
    assert fingerprints(labelled, ["messages"]) == fingerprints(chat(), ["messages"])


def _asking(*options):
    return {"state": "a", "questions": {"q": {"criteria": dict.fromkeys(options)}}}


@pytest.mark.parametrize(
    ("api", "one", "other"),
    [
        (SYSTEM_ONE, _asking("x", "y"), _asking("y", "x")),
        (
            SYSTEM_ONE,
            _asking() | {"state": {"a": 1, "b": 2}},
            _asking() | {"state": {"b": 2, "a": 1}},
        ),
        (GENERATE, completion(context=[1, 2]), completion(context=[2])),
        (GENERATE, completion(images=["AA"]), completion()),
        (GENERATE, completion([1], suffix="a"), completion([1])),
    ],
    ids=range(5),
)
def test_all_that_the_model_reads_is_in_a_fingerprint(api, one, other):
    assert fingerprints(one, api.text_fields) != fingerprints(other, api.text_fields)


async def test_a_new_ledger_is_private(serve, vllm, tmp_path):
    await serve(vllm, "--ledger", tmp_path / "run.jsonl")
    assert (tmp_path / "run.jsonl").stat().st_mode & 0o777 == 0o600
