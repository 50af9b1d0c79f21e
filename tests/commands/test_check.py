"""`admission-proxy check`."""

import gzip
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from admission.apis.compression import zstd
from admission.proof.datasets.shapes import path_of
from admission.testing.simulator import MODEL
from tests.standins.vllm import Scorer
from tests.support.inprocess import run
from tests.support.proxy import COMMAND, clean_env
from tests.support.requests import (
    CHAT,
    CHAT_OVERHEAD,
    COMPLETIONS,
    RECORDED,
    chat,
    completion,
    decision,
)
from tests.support.servers import tokens, words


def jsonl(*bodies):
    return b"".join(
        (one if isinstance(one, bytes) else json.dumps(one).encode()) + b"\n" for one in bodies
    )


def verdicts(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def check(vllm, tmp_path):
    def check(content, *flags, name="requests.jsonl"):
        (tmp_path / name).write_bytes(content)
        return run("check", tmp_path / name, "--upstream", vllm.url, "--cap", 100, *flags)

    return check


def test_a_file_that_fits_exits_0_and_runs_nothing(check, start, vllm):
    done = check(jsonl(chat(), completion(), decision()), *start.shim(vllm).flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert "3 of 3 fit; 0 would be refused." in done.stdout
    posted = {seen.target for seen in vllm.seen if seen.method == "POST"}
    assert posted == {"/tokenize", "/v1/chat/completions/render"}


@pytest.mark.parametrize(
    "row",
    [
        {"url": COMPLETIONS, "body": completion(words(200))},
        {"conversations": [{"from": "human", "value": words(200)}]},
        {"system": "So.", **completion(words(200))},
    ],
    ids=range(3),
)
def test_an_instruction_does_not_make_an_alpaca_row_of_a_request(check, row):
    (verdict,) = verdicts(check(jsonl({"instruction": "Be brief.", **row}), "--json"))
    assert verdict["code"] == "context_length_exceeded"


def test_a_prompt_that_is_the_name_of_a_role_is_read(check):
    assert check(jsonl(completion("user"), chat("user"))).returncode == 0


def test_a_quoted_tab_in_a_short_row_is_not_taken_for_a_separator(check):
    done = check(b'id\tprompt\tnote\n1\t"a\tb"\n', name="data.tsv")
    assert (done.returncode, "two ways" in done.stderr) == (2, True)


def test_a_cap_may_be_any_large_number(check):
    assert check(jsonl(chat()), "--cap", 2**63 - 1, "--max-body-bytes", 2**63).returncode == 0


def test_refused_and_bad_lines_are_reported_by_number_and_the_rest_go_on(check):
    batch = {
        "custom_id": "item\x1b[2J",
        "method": "POST",
        "url": COMPLETIONS,
        "body": completion(words(130)),
    }
    done = check(jsonl(completion(words(100)), b"", b"{oops", batch, {"input": "Hi"}, chat()))
    assert done.returncode == 1
    lines = done.stdout.splitlines()
    assert lines[0].startswith("line 3: invalid_request: The request body is not JSON")
    assert lines[1].startswith("line 4 (item\\x1b[2J): context_length_exceeded: 30 over")
    assert lines[2].endswith("choose with --route.")
    assert [line.split()[:4] for line in lines if "#" in line] == [
        ["up", "to", "40", "1"],
        ["up", "to", "100", "1"],
        ["over", "100", "1", "#" * 30],
    ]
    assert lines[-1] == "2 of 5 fit; 3 would be refused."


def test_the_histogram_says_when_another_limit_is_the_tighter(check):
    done = check(jsonl(completion(words(60)), completion(words(101))), "--max-model-len", 50)
    assert "1 request fit the cap, but not the server's limits.\n" in done.stdout


def test_verdicts_keep_the_files_order_whatever_order_they_finish_in(check):
    sizes = [(number * 37) % 200 + 1 for number in range(200)]
    found = verdicts(
        check(jsonl(*(completion(words(n) if n % 2 else [1] * n) for n in sizes)), "--json")
    )
    assert [(one["line"], one["prompt_tokens"], one["admit"]) for one in found] == [
        (line, size, size <= 100) for line, size in enumerate(sizes, 1)
    ]


def test_an_openai_batch_file_gives_the_recorded_counts(check):
    lines = [
        {"custom_id": case["name"], "url": case["path"], "body": case["body"]} for case in RECORDED
    ]
    found = {
        one["custom_id"]: one["total_tokens"] for one in verdicts(check(jsonl(*lines), "--json"))
    }
    assert found == {case["name"]: case["prompt_tokens"] for case in RECORDED}


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (decision(), "/v1/systemone"),
        ({"input": "x", "questions": []}, "/v1/decisions"),
        (chat(), CHAT),
        ({"messages": [[]]}, f"{CHAT}/batch"),
        (chat(system="x"), "/v1/messages"),
        (chat([{"type": "tool_result"}]), "/v1/messages"),
        (completion(), COMPLETIONS),
        ({"input": "x", "instructions": "y"}, "/v1/responses"),
        ({"input": [{"role": "user"}]}, "/v1/responses"),
        ({"input": ["x"]}, "/v1/embeddings"),
        ({"query": "x", "documents": []}, "/rerank"),
        ({"prompt": "x", "state": "Ohio"}, COMPLETIONS),
    ],
)
def test_the_api_is_known_by_its_shape(body, path):
    assert path_of(body) == path


def test_the_route_flag_settles_an_ambiguous_shape(check):
    routes = ("/v1/embeddings", "/v1/responses")
    found = [
        verdicts(check(jsonl({"input": "Hi"}), "--json", "--route", route)) for route in routes
    ]
    assert [one["prompt_tokens"] for (one,) in found] == [1, 31]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("windows.jsonl", lambda raw: b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n") + b" \r\n"),
        ("unfinished.jsonl", bytes.rstrip),
        ("requests.jsonl.gz", gzip.compress),
        ("requests.jsonl.zst", zstd.compress),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(check, name, save):
    raw = jsonl(chat("東京"), completion(words(101)))
    done = check(save(raw), "--json", name=name)
    assert [one["prompt_tokens"] for one in verdicts(done)] == [CHAT_OVERHEAD + tokens("東京"), 101]


def test_standard_input(vllm):
    done = run("check", "-", "--upstream", vllm.url, "--json", stdin=jsonl(chat()))
    assert (done.returncode, verdicts(done)[0]["prompt_tokens"]) == (0, 31)


def test_a_line_over_the_size_limit_is_skipped_whole(check):
    found = verdicts(
        check(jsonl(completion(words(900)), chat()), "--json", "--max-body-bytes", 200)
    )
    assert [(one["line"], one["code"]) for one in found] == [(1, "body_too_large"), (2, None)]


@pytest.mark.parametrize(
    ("content", "flags", "named"),
    [
        (b"\n", (), "holds no request"),
        (jsonl(chat()), ("--offline",), "needs --tokenizer"),
        (jsonl(chat()), ("--template", "{a"), "--template: "),
        (jsonl(chat()), ("--template", "no field"), "names no field"),
        (json.dumps([chat()], indent=1).encode()[:-3], (), "one JSON object on each line"),
        (json.dumps(chat()).encode("utf-16"), (), "not UTF-8"),
        (gzip.compress(jsonl(chat()), mtime=0), (), "ends in .gz"),
        (jsonl(chat()), ("--route", "/generative_scoring"), "not a counted route"),
    ],
    ids=range(8),
)
def test_an_unusable_file_exits_2(check, content, flags, named):
    done = check(content, *flags)
    assert (done.returncode, named in done.stderr) == (2, True)


def test_an_unusable_set_up_exits_2(check, start, vllm):
    assert run("check", "absent.jsonl", "--upstream", vllm.url).returncode == 2
    assert (
        "cannot connect" in check(jsonl(chat()), "--upstream", start.vllm(start=False).url).stderr
    )
    vllm.answer("/v1/messages/count_tokens", {}, 500)
    done = check(jsonl(chat(), chat(system="x")))
    assert (done.returncode, "stopped at line 2" in done.stderr) == (2, True)


def test_a_terminal_gets_a_progress_bar_and_a_pipe_only_verdicts(vllm, tmp_path):
    (tmp_path / "requests.jsonl").write_bytes(jsonl(chat(), chat()))
    screen, terminal = pty.openpty()
    command = [*COMMAND, "check", tmp_path / "requests.jsonl", "--upstream", vllm.url, "--json"]
    piped = subprocess.check_output(command, stderr=terminal, env=clean_env(TERM="xterm"))
    assert [json.loads(line)["line"] for line in piped.splitlines()] == [1, 2]
    assert b"2 lines, 0 refused" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)


def test_a_long_record_gets_its_true_size_and_the_summary_says_what_cap_would_do(check):
    sizes = [*range(1, 99), 60_000, 140_000]
    done = check(jsonl(*(completion(words(size)) for size in sizes)))
    assert "line 99: context_length_exceeded: 59900 over: it has 60000 tokens" in done.stdout
    # That one is over /tokenize's own limit, so it is counted in pieces.
    assert "139900 over: it is put at 140000 tokens" in done.stdout
    assert "p50 50, p90 90, p99 60000, max 140000." in done.stdout
    assert "The smallest cap that admits everything is 140000" in done.stdout


def test_a_large_field_that_is_ignored_is_named(check):
    rows = jsonl({"prompt": "Sum it up.", "passage": words(900), "label": "b"})
    lines = check(rows).stdout.splitlines()
    assert lines[-2].startswith("The field `passage` was ignored in 1 of the rows")
    assert lines[-1] == "1 of 1 fit, but not all of each row was read; 0 would be refused."
    done = check(rows, "--json")
    assert (verdicts(done)[0]["ignored"], "`passage`" in done.stderr) == (["passage"], True)
    done = check(rows, "--template", "{prompt} {passage}")
    assert (done.returncode, "ignored" in done.stdout) == (1, False)


def test_the_model_is_the_flags_or_the_rows_or_the_servers(check, vllm):
    rows = jsonl(chat(model="gpt-x"), {"prompt": "Hi"})
    assert [one["admit"] for one in verdicts(check(rows, "--json"))] == [False, True]
    assert {"model": "smol", "prompt": "Hi", "add_special_tokens": True} in [
        seen.json for seen in vllm.received("/tokenize")
    ]
    assert check(rows, "--model", "smol").returncode == 0


def test_offline_counts_every_api_and_asks_no_server(check, start, vllm):
    shim = start.shim(vllm)
    billed = shim.post("/v1/systemone", decision(questions=3)).json["usage"]["input_tokens"]
    rows = [{"url": case["path"], "body": case["body"]} for case in RECORDED]
    rows += [{"url": "/api/chat", "body": chat()}, {"query": "a", "documents": ["a a"]}]
    rows += [decision(questions=3), decision(words(301))]
    vllm.seen.clear()
    flags = ("--offline", "--tokenizer", MODEL, "--json", "--cap", 1000, *shim.flags[2:])
    *found, cut = verdicts(check(jsonl(*rows), *flags))
    expected = [*(case["prompt_tokens"] for case in RECORDED), 31, 3, billed]
    assert [(one["total_tokens"], one["exact"]) for one in found] == [(n, False) for n in expected]
    assert (cut["limit"], vllm.seen) == (300, [])


@pytest.fixture
def command(vllm, tmp_path):
    (tmp_path / "requests.jsonl").write_bytes(jsonl(*[completion([1] * 200)] * 2000))
    return [*COMMAND, "check", tmp_path / "requests.jsonl", "--upstream", vllm.url, "--json"]


def test_a_full_disk_ends_it_with_one_line(command):
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=clean_env())
    assert (done.returncode, done.stderr.count(b"\n"), b"No space" in done.stderr) == (2, 1, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE], ids=["ctrl-c", "closed pipe"])
def test_ctrl_c_and_a_closed_pipe_end_it_in_silence(command, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=clean_env(), **pipes) as process:
        process.stdout.readline()
        if number == signal.SIGINT:
            process.send_signal(number)
            process.stdout.read()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)


def test_a_field_that_a_rerank_ignores_gets_advice_that_works_there(check, start):
    flags = "--route", "/v1/rerank", "--upstream", start.server(Scorer("paired")).url
    row = {"query": "Who won?", "pos": ["The hare won."], "neg": [words(600)]}
    done = check(jsonl(row), *flags)
    assert "--template" not in done.stdout
    assert (
        "move it into one of the fields that /v1/rerank takes: `query`, `documents`" in done.stdout
    )
    done = check(jsonl({"query": row["query"], "documents": row["pos"] + row["neg"]}), *flags)
    assert "`documents[1]` has 606 tokens" in done.stdout
