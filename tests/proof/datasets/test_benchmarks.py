"""Model-written files in the forms that public benchmarks are published in."""

import json

import pytest

from tests.support.inprocess import run
from tests.support.requests import CHAT_OVERHEAD
from tests.support.servers import tokens
from tests.support.sweep import ALLOW_TOOLS

_SKY = {"name": "sky", "description": "Tells the weather.", "parameters": {"type": "object"}}
_TALKS = [
    {"conversations": [{"from": "human", "value": "Rain?"}], "tools": json.dumps(tools)}
    for tools in ([_SKY], [])
]
_QAS = [{"context": "The hare won.", "qas": [{"id": "q1", "question": "Who?"}]}]
_SQUAD = json.dumps({"version": "1", "data": [{"title": "Race", "paragraphs": _QAS}]})
_TASK = json.dumps({"name": "sums", "examples": [{"input": "Two?", "target": "4"}]}, indent=1)
_PASSAGES = json.dumps({"q": "Who?", "ctxs": [{"text": "A hare."}, {"text": "A fox."}]})
_GLUE = 'index\tsentence\n0\t"It began\n1\tIt went on\n2\tIt ended"\n'
_SPACED = 'n,text,label\n1, "Rain, then sun"\n'
_LOOP = r"{% for one in ctxs %}{{ one.text }}\n{% endfor %}{{ q }}"


@pytest.fixture
def check(vllm, tmp_path):
    def check(name, content, *flags):
        (tmp_path / name).write_text(content)
        return run("check", tmp_path / name, *vllm.flags, *ALLOW_TOOLS, "--json", *flags)

    return check


def sizes(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line)["prompt_tokens"] - CHAT_OVERHEAD for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("name", "content", "flags", "texts"),
    [
        ("talks.json", json.dumps(_TALKS), (), ["Rain?"] * 2),
        ("alpaca.json", '[{"instruction": "Add.", "input": "", "output": "4"}]', (), ["Add."]),
        ("alpaca.json", '[{"instruction": "Add.", "input": "2, 2"}]', (), ["Add.\n\n2, 2"]),
        ("ctxs.jsonl", _PASSAGES, ("--template", "{ctxs[1][text]} {q}"), ["A fox. Who?"]),
        ("ctxs.jsonl", _PASSAGES, ("--jinja", _LOOP), ["A hare.\nA fox.\nWho?"]),
        ("ctxs.jsonl", _PASSAGES, ("--jinja", "q"), ["Who?"]),
        (
            "turns.jsonl",
            '{"turns": ["A bird.", "More."]}',
            ("--template", "{turns[0]}"),
            ["A bird."],
        ),
        (
            "quiz.csv",
            "Warm?,ice\nCold?,fire\n",
            ("--no-header", "--template", "{0} {1}"),
            ["Warm? ice", "Cold? fire"],
        ),
        (
            "sums.tsv",
            "Two and two?\t4\nOne?\t1\n",
            ("--no-header", "--template", "{0}"),
            ["Two and two?", "One?"],
        ),
        (
            "squad.json",
            _SQUAD,
            ("--rows", "data.paragraphs.qas", "--template", "{context} {question}"),
            ["The hare won. Who?"],
        ),
        ("task.json", _TASK, ("--rows", "examples", "--template", "{input}"), ["Two?"]),
        (
            "glue.tsv",
            _GLUE,
            ("--quotes", "none", "--template", "{sentence}"),
            ['"It began', "It went on", 'It ended"'],
        ),
        ("glue.tsv", 'n\ts\n0\t"So" it began\n', ("--template", "{s}"), ['"So" it began']),
        ("spaced.csv", _SPACED, ("--quotes", "spaced", "--template", "{text}"), ["Rain, then sun"]),
    ],
    ids=range(14),
)
def test_each_is_read_as_it_is_meant(check, name, content, flags, texts):
    assert sizes(check(name, content, *flags)) == list(map(tokens, texts))


@pytest.mark.parametrize(
    ("name", "content", "flags", "named"),
    [
        ("quiz.csv", "Warm?,ice\nCold?,fire\n", ("--template", "{0}"), "--no-header"),
        ("task.json", _TASK, ("--template", "{input}"), "--rows examples"),
        ("glue.tsv", _GLUE, ("--template", "{sentence}"), "two ways from line 3"),
        ("spaced.csv", _SPACED, ("--template", "{text}"), "--quotes spaced"),
        ("ctxs.jsonl", _PASSAGES, ("--jinja", "{{ q.__class__.__mro__ }}"), "unsafe"),
        ("ctxs.jsonl", _PASSAGES, ("--jinja", "{{ absent }}"), "'absent' is undefined"),
    ],
    ids=range(6),
)
def test_one_that_is_unclear_exits_2_and_says_how_to_read_it(check, name, content, flags, named):
    done = check(name, content, *flags)
    assert (done.returncode, named in done.stdout + done.stderr) == (2, True), done.stdout


@pytest.mark.parametrize("flags", [(), ("--template", "Read: {prompt}")])
def test_a_row_from_which_nothing_was_read_does_not_fit(check, flags):
    done = check("rows.csv", "n,prompt\n1,Hi\n2,\n", *flags)
    assert (done.returncode, "Nothing was read" in done.stdout) == (1, True)


def test_a_folder_has_a_row_for_each_file(vllm, tmp_path):
    (tmp_path / "b").mkdir()
    for name, text in ("a.txt", "\ufeffOne."), ("b/c.md", "Two, three."), (".hidden", "No."):
        (tmp_path / name).write_text(text)
    done = run("check", tmp_path, *vllm.flags, "--json")
    assert (sizes(done), '"b/c.md"' in done.stdout) == ([2, 4], True)


@pytest.mark.parametrize("flags", [("--template", "{0}"), ("--template", "{1} {0}")])
def test_a_first_row_with_a_number_in_it_is_not_lost_as_a_header(check, flags):
    done = check("sums.csv", "One less one?,0,1\nTwo less one?,1,1\n", *flags)
    assert (done.returncode, "give --no-header" in done.stderr) == (2, True)


def test_a_header_that_may_be_a_record_is_named(check):
    doubt = "The first row of"
    assert doubt in check("sums.csv", "0,1\nOne?,1\n", "--template", "{0}").stderr
    assert doubt in check("sums.csv", "Is it warm?,prompt\nCold?,Hi\n").stderr
    assert doubt not in check("sums.csv", ",my id,prompt\n0,a,Hi\n").stderr


def test_the_summary_says_what_was_counted(vllm, tmp_path):
    (data := tmp_path / "rules.jsonl").write_text('{"key": 2, "prompt": "Hi", "kwargs": [{}]}\n')
    summary = run("check", data, *vllm.flags).stdout
    assert "1 row counted for /v1/completions, from `prompt`. Those are bare completions" in summary
    assert 'give --template "{prompt}"' in summary
    summary = run("check", data, *vllm.flags, "--template", "{prompt}").stdout
    assert "1 row counted for /v1/chat/completions, from `prompt`.\n" in summary
