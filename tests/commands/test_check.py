"""`admission-proxy check`."""

import gzip
import json
import os
import pty
import subprocess

import pytest

from admission.commands.requestfile import read_item
from admission.compression import zstd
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
    assert {seen.target for seen in vllm.seen if seen.method == "POST"} == {"/tokenize"}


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
    assert "Within the cap, but over another limit on length: 1\n" in done.stdout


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
    ],
)
def test_the_api_is_known_by_its_shape(body, path):
    assert read_item(json.dumps(body).encode(), None).path == path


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
        (json.dumps([chat()], indent=1).encode(), (), "one JSON object on each line"),
        (json.dumps(chat()).encode("utf-16"), (), "not UTF-8"),
        (gzip.compress(jsonl(chat()), mtime=0), (), "ends in .gz"),
        (jsonl(chat()), ("--route", "/generative_scoring"), "not a counted route"),
    ],
    ids=range(5),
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
