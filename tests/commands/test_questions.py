"""`check` and `--against` on a plain data set, whose rows are the states of decisions."""

import json

import pytest

from tests.support.inprocess import run
from tests.support.requests import CHAT, QUESTIONS, SYSTEM_ONE
from tests.support.servers import words

ROWS = [
    {"id": "a", "record": {"note": "It leaks.\nSince Mönday."}},
    {"id": "b", "record": words(400)},
]


@pytest.fixture(scope="module")
def shim(shared, shared_vllm):
    return shared.shim(shared_vllm)


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


@pytest.fixture
def questions(tmp_path):
    path = tmp_path / "questions.json"
    path.write_text(json.dumps(QUESTIONS), encoding="utf-8-sig")
    return path


@pytest.mark.parametrize(
    ("flags", "state"),
    [
        ((), ROWS[0]),
        (("--template", "{record}"), ROWS[0]["record"]),
        (("--template", "Id: {id}"), "Id: a"),
    ],
    ids=["the whole row", "a field", "a text"],
)
def test_a_row_is_counted_as_the_shim_bills_it(shim, data, questions, flags, state):
    done = run("check", data, "--questions", questions, "--json", *flags, *shim.flags)
    first = json.loads(done.stdout.splitlines()[0])
    billed = shim.post(SYSTEM_ONE, {"state": state, "questions": QUESTIONS}).json["usage"]
    assert (first["route"], first["total_tokens"]) == (SYSTEM_ONE, billed["input_tokens"])


def test_a_record_over_the_shims_limit_is_refused(shim, data, questions):
    done = run("check", data, "--questions", questions, "--template", "{record}", *shim.flags)
    assert done.returncode == 1
    assert "line 2 (b): context_length_exceeded: 100 over" in done.stdout


@pytest.mark.parametrize("flags", [(), ("--template", "{record}")])
def test_with_a_shim_plain_rows_need_questions_or_a_route(shim, data, flags):
    done = run("check", data, *flags, *shim.flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--questions FILE" in done.stderr
    assert "--route" in done.stderr


def test_a_route_has_them_counted_as_chats(shim, data):
    done = run("check", data, "--template", "{record}", "--route", CHAT, *shim.flags)
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("content", "named"),
    [("{", "is not JSON"), ("{}", "must hold"), ('{"type": "noul"}', "must hold"), (None, "read")],
)
def test_a_bad_file_of_questions_is_named(shim, data, tmp_path, content, named):
    path = tmp_path / "bad.json"
    if content:
        path.write_text(content)
    done = run("check", data, "--questions", path, *shim.flags)
    assert done.returncode == 2
    assert done.stderr.startswith("admission-proxy: --questions: ")
    assert named in done.stderr


@pytest.mark.parametrize(
    ("write", "status"),
    [
        (lambda state: state, 0),
        (json.dumps, 0),
        (lambda state: json.dumps(state, ensure_ascii=False, separators=(",", ":")), 0),
        (lambda state: json.dumps(state)[:-6], 1),
    ],
    ids=["object", "string", "compact", "cut"],
)
def test_an_object_matches_itself_sent_as_json(start, shim, questions, tmp_path, write, status):
    data, ledger = tmp_path / "one.jsonl", tmp_path / "ledger.jsonl"
    data.write_text(json.dumps(ROWS[0]))
    proxy = start.proxy(shim, "--ledger", ledger)
    assert proxy.post(SYSTEM_ONE, {"state": write(ROWS[0]), "questions": QUESTIONS}).status == 200
    proxy.process.terminate()
    proxy.process.wait()
    assert run("report", ledger, "--against", data, "--questions", questions).returncode == status
