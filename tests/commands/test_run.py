"""`admission-proxy run`, around a small client that sends the requests in a file."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from admission.testing.simulator import MODEL
from tests.support.proxy import COMMAND, clean_env, eventually, run
from tests.support.requests import CHAT, COMPLETIONS, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import tokenizer, words

CLIENT = """
import json, os, sys, urllib.request
for path, body in json.load(sys.stdin):
    try: urllib.request.urlopen(sys.argv[1] + path, json.dumps(body).encode()).read()
    except urllib.error.HTTPError: pass
"""
TEXTS = {
    name: f"The {name} " + " ".join(f"{name}{number}" for number in range(20))
    for name in ("ant", "bee", "cat", "dog", "eel")
}


@pytest.fixture
def prove(vllm, tmp_path):
    def prove(requests, rows, *flags, behind=vllm):
        (data := tmp_path / "data.jsonl").write_text(
            "".join(json.dumps(one) + "\n" for one in rows)
        )
        ledger, saved = tmp_path / "run.jsonl", tmp_path / "report.json"
        ledger.unlink(missing_ok=True)
        against = ["--against", data] if rows else []
        done = run(
            *("run", *behind.flags, *against, *flags, "--ledger", ledger, "--json", saved),
            *("--", sys.executable, "-c", CLIENT, "{url}"),
            stdin=json.dumps(requests).encode(),
        )
        found = json.loads(saved.read_text())
        assert (done.returncode, done.stdout.splitlines()[-1]) == (
            1 - found["ok"],
            found["verdict"],
        )
        # Only `run` has read the data, so only it can warn of what it saw there.
        later = json.loads(run("report", ledger, "--json").stdout)
        assert later | {"warnings": []} == found | {"warnings": []}
        assert "ant7" not in ledger.read_text()
        failed = {one["id"]: one["outcome"] for one in found["failures"] or ()}
        return found | {"failed": failed, "said": done.stderr}

    return prove


def test_records_are_found_inside_prompts_and_each_failure_is_told_apart(prove):
    texts = TEXTS | {"fox": f"The fox {words(600)}", "gnu": "Why?", "hen": "How?"}
    examples = f"Q: {texts['eel']}\nA: yes\n\n"
    ids = tokenizer(MODEL).encode(f"{examples}Q: {texts['bee']}\nA:")
    requests = [
        (CHAT, chat(f"{examples}Q: {texts['ant'].replace(' ', '  ')}\nA:")),
        (COMPLETIONS, completion([ids])),
        (COMPLETIONS, completion(f"Q: {texts['cat']}\nA:"[60:])),
        (COMPLETIONS, completion(f"{examples}Q: {texts['dog'][:70]}\nA:")),
        (CHAT, chat(texts["fox"])),
        (CHAT, chat("How?")),
        (CHAT, chat("A probe of the client's own.")),
    ]
    rows = [{"id": name, "q": text} for name, text in texts.items()]
    found = prove(requests, rows, "--field", "q", "--cap", 500)
    assert found["failed"] == {
        "cat": "partial",
        "dog": "partial",
        "eel": "unsent",
        "fox": "refused",
        "gnu": "too_short",
    }
    assert [one["share"] for one in found["failures"][:2]] == [0.52, 0.58]
    assert (found["unmatched"], found["proves"], found["fields"]) == (1, "records", ["q"])


@pytest.mark.parametrize("flags", [("--field", "state"), ()])
def test_equal_records_need_a_prompt_each(prove, start, vllm, flags):
    rows, shim = [decision(TEXTS["ant"], 3)] * 2, start.shim(vllm)
    requests = [(SYSTEM_ONE, row) for row in rows]
    assert prove(requests, rows, *flags, behind=shim)["ok"]
    assert prove(requests[:1], rows, *flags, behind=shim)["missing"] == [2]


def test_lm_evals_samples_prove_the_examples_and_every_choice(prove):
    def sample(number, *requests):
        arguments = {
            f"gen_args_{at}": dict(zip(("arg_0", "arg_1"), one, strict=True))
            for at, one in enumerate(requests)
        }
        return {"doc_id": number, "doc": {}, "arguments": arguments}

    encode, turns = (
        tokenizer(MODEL).encode,
        [{"role": "system", "content": "Hi"}, *chat()["messages"]],
    )
    rows = [
        *[sample(0, (TEXTS["ant"], {"until": []}))] * 2,
        sample(1, (TEXTS["bee"], " yes"), (TEXTS["bee"], " no")),
        sample(2, ([json.dumps(turns)], {})),
        sample(3, (TEXTS["cat"], " yes"), (TEXTS["cat"], " not at all")),
    ]
    prompts = [TEXTS["ant"], f"{TEXTS['bee']} yes", f"{TEXTS['bee']} no", f"{TEXTS['cat']} yes"]
    sent = [*map(encode, prompts), encode(f"{TEXTS['cat']} not at all")[1:]]
    found = prove(
        [(COMPLETIONS, completion(sent, max_tokens=1)), (CHAT, chat(messages=turns))], rows
    )
    assert (found["records"], found["missing"], found["unmatched"]) == (4, [3], 1)


def test_samples_of_two_tasks_are_told_apart_and_a_plain_row_is_no_sample(prove):
    rows = [{"doc_id": 0, "doc": {}, "arguments": [[text, {}]]} for text in ("One", "Two")]
    rows.append({"doc_id": 7, "prompt": "Three", "arguments": {"a": 1}})
    found = prove([(COMPLETIONS, completion(text)) for text in ("One", "Three")], rows)
    assert (found["records"], found["missing"]) == (3, [0])


def test_a_table_with_no_header_leaves_none_of_its_text_in_the_ledger(vllm, tmp_path):
    (data := tmp_path / "data.csv").write_text("A private question,yes\nAnother,no\n")
    ledger = tmp_path / "run.jsonl"
    done = run("run", *vllm.flags, "--against", data, "--ledger", ledger, "--", "true")
    assert ("give --no-header" in done.stdout, "A private" in ledger.read_text()) == (True, False)


def test_a_run_with_no_prompt_is_not_whole_and_one_with_no_data_says_so(prove):
    assert not prove([], [])["ok"]
    found = prove([(CHAT, chat())], [])
    assert (found["ok"], found["open"], "were not looked for" in str(found["checks"])) == (
        True,
        False,
        True,
    )


def test_the_command_has_the_address_and_its_failure_is_apart_from_the_proof(vllm, tmp_path):
    script = """curl -s -o /dev/null $OPENAI_BASE_URL/chat/completions \\
    -d '{"messages": [{"role": "user", "content": "a"}]}'
    echo $ANTHROPIC_BASE_URL $OLLAMA_HOST {url}; exit 3"""
    ledger = tmp_path / "run.jsonl"
    done = run("run", *vllm.flags, "--ledger", ledger, "--", "sh", "-c", script)
    assert (done.returncode, len(set(done.stdout.splitlines()[0].split()))) == (1, 1)
    assert done.stdout.endswith("1 distinct prompt whole. Apart from the proof, sh exited 3.\n")
    assert done.stderr.endswith("Exiting 1: the run was whole, but sh exited 3.\n")
    assert run("report", ledger).returncode == 0


def test_the_page_shows_only_the_program_and_the_names_of_its_flags(vllm, tmp_path):
    words = ["SECRET", "--auth", "SECRET", "--pw=SECRET", "-uSECRET", "--SECRET", "-v", "\x1b[2J"]
    run("run", *vllm.flags, "--html", tmp_path / "page.html", "--", "/bin/true", *words)
    html = (tmp_path / "page.html").read_text()
    assert "<code>true ... --auth ... --pw ... -u ... -v ...</code>" in html
    assert ("SECRET" in html, "sha256:" in html) == (False, True)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--",), "give the command"),
        (("--", "no-such-program"), "cannot run"),
        (("--ledger", __file__, "--", "true"), "needs a new file"),
        (("--field", "q", "--", "true"), "need data in --against"),
        (("--field", "q", "--against", "absent.csv", "--", "true"), "cannot read"),
        (("--html", "absent/page.html", "--", "true"), "cannot write"),
        (("--upstream", "127.0.0.1:1", "--upstream-timeout", 1, "--", "true"), "not become ready"),
    ],
    ids=range(7),
)
def test_what_cannot_start_exits_2(vllm, flags, named):
    done = run("run", *vllm.flags, *flags)
    assert (done.returncode, named in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_command_and_nothing_is_left_running(vllm, number):
    script = "trap 'exit 7' INT TERM; (trap '' INT TERM; exec sleep 100) & echo $!; wait"
    command = [*COMMAND, "run", *vllm.flags, "--", "sh", "-c", script]
    with subprocess.Popen(
        command, env=clean_env(), stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        left_behind = psutil.Process(int(process.stdout.readline()))
        os.kill(process.pid, number)
        assert (b"sh exited 7" in process.stdout.read(), process.wait()) == (True, 1)
    eventually(lambda: not left_behind.is_running() or left_behind.status() == "zombie")


def test_the_command_is_not_handed_the_servers_key_or_a_named_clients(vllm):
    keys = {"ADMIT_UPSTREAM_API_KEY": "SECRET", "ADMIT_CLIENTS": '{"app": {"key": "SECRET2"}}'}
    done = run("run", *vllm.flags, "--api-key", "own", "--", "env", env=keys)
    assert ("OPENAI_API_KEY=own\n" in done.stdout, "SECRET" in done.stdout) == (True, False)


def test_a_killed_run_takes_its_command_with_it_and_is_never_whole(vllm, tmp_path):
    ledger = tmp_path / "run.jsonl"
    script = f"""curl -s -o /dev/null {{url}}{CHAT} -d '{json.dumps(chat())}'
    sleep 100 & echo $!; wait"""
    command = [*COMMAND, "run", *vllm.flags, "--ledger", ledger, "--", "sh", "-c", script]
    with subprocess.Popen(
        command, env=clean_env(), stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        left_behind = psutil.Process(int(process.stdout.readline()))
        eventually(lambda: '"result"' in ledger.read_text())
        process.kill()
    eventually(lambda: not left_behind.is_running() or left_behind.status() == "zombie")
    done = run("report", ledger)
    assert (done.returncode, "it failed the check `finished`." in done.stdout) == (1, True)


def test_answers_are_counted_one_by_one_and_calls_that_only_score_are_not(prove, vllm):
    def ending(*reasons):
        choices = [{"text": "", "finish_reason": reason} for reason in reasons]
        vllm.answer(COMPLETIONS, {"choices": choices})

    texts = [TEXTS["ant"], TEXTS["bee"]]
    rows = [{"prompt": text} for text in texts]
    ending("stop", "length", "length", "length")
    found = prove([(COMPLETIONS, completion(texts, n=2, max_tokens=9))], rows)
    assert [(row["answers"], row["stopped_by_client"]) for row in found["rows"]] == [(2, 1), (2, 2)]
    assert (found["ok"], "3 of 4 answers stopped at the client's" in found["verdict"]) == (
        True,
        True,
    )

    ending("length", "length")
    found = prove([(COMPLETIONS, completion(texts, max_tokens=1, echo=True, logprobs=1))], rows)
    assert (found["ok"], found["answers"], found["hit_output_limit"]) == (True, 0, 0)
    for flags in (), ("--default-max-tokens", 5):
        found = prove([(COMPLETIONS, completion(texts))], rows, *flags)
        assert found["verdict"] == "This run was not whole: it failed the check `answers`."
        assert found["hit_written_limit"] == (2 if flags else 0)


def test_plain_rows_are_proved_with_no_flag(prove):
    rows = [{"_id": name, "prompt": text, "label": "yes"} for name, text in TEXTS.items()]
    requests = [(CHAT, chat(f"Read: {text}")) for text in TEXTS.values()]
    found = prove(requests, rows)
    assert (found["ok"], found["proves"], found["fields"]) == (True, "records", ["prompt"])
    assert prove([*requests[:4], (CHAT, chat(TEXTS["eel"][:70]))], rows)["failed"] == {
        "eel": "partial"
    }
    assert prove([(CHAT, chat(text)) for text in TEXTS.values()], rows)["proves"] == "prompts"


def test_refusals_are_reported_as_they_happen(prove):
    too_long = (CHAT, chat(words(600)))
    said = prove([too_long] * 2, [], "--cap", 500)["said"]
    assert (said.count("admission-proxy refused request"), "--refusal-status" in said) == (2, False)
    said = prove([too_long] * 25, [], "--cap", 500)["said"]
    assert (said.count("refused request"), said.count("need --refusal-status 400")) == (20, 1)


def test_a_hosted_judge_is_told_that_it_needs_its_own_address(prove):
    requests = [(CHAT, chat(TEXTS["ant"])), (CHAT, chat(TEXTS["ant"], model="gpt-x"))]
    rows = [{"q": TEXTS["ant"]}]
    found = prove(requests, rows, "--field", "q")
    advice = "The server has no model `gpt-x`, and a hosted judge needs its own address."
    assert (found["ok"], advice in found["said"]) == (False, True)
    assert prove(requests, rows, "--field", "q", "--model", "smol")["ok"]


def test_inspects_own_model_must_come_through(vllm, tmp_path):
    inspect = tmp_path / "inspect"
    inspect.write_text(
        f"#!/bin/sh\ncurl -s $OPENAI_BASE_URL/chat/completions -d '{json.dumps(chat())}'"
    )
    inspect.chmod(0o755)
    for model, status in ("openai-api/proxy/smol", 0), ("vllm/smol", 0), ("openai/gpt-x", 1):
        assert run("run", *vllm.flags, "--", inspect, "eval", "--model", model).returncode == status


def test_every_file_of_samples_from_the_run_is_read_with_its_results(vllm, tmp_path):
    def outputs(folder, prompts):
        time = "2026-01-01T10-00-00.5"
        samples = [
            {"doc_id": n, "doc": {}, "arguments": [[text, {}]]} for n, text in enumerate(prompts)
        ]
        results = {"model_name": "smol", "n-samples": {"quiz": {"original": 30, "effective": 2}}}
        (tmp_path / "made" / folder).mkdir(parents=True)
        lines = "".join(json.dumps(sample) + "\n" for sample in samples)
        (tmp_path / "made" / folder / f"samples_quiz_{time}.jsonl").write_text(lines)
        (tmp_path / "made" / folder / f"results_{time}.json").write_text(json.dumps(results))

    def sweep(prompts):
        write_samples = f"sleep 0.1; cp -r {tmp_path}/made/* {tmp_path}/out"
        script = f"{sys.executable} -c '{CLIENT}' {{url}}; {write_samples}"
        requests = [(COMPLETIONS, completion(prompts, max_tokens=1))]
        flags = *vllm.flags, "--against", tmp_path / "out"
        return run("run", *flags, "--", "sh", "-c", script, stdin=json.dumps(requests).encode())

    (tmp_path / "out").mkdir()
    outputs("none", ["One", "Two"])
    assert "the server read 2 of 30 records whole" in sweep(["One", "Two"]).stdout
    outputs("many", ["Examples. One", "Examples. Two"])
    done = sweep(["One", "Two", "ples. One", "ples. Two"])
    assert (done.returncode, "2 of 4 records arrived whole" in done.stdout) == (1, True)
