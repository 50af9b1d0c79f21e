"""`run` around real lm-eval and Inspect, on a vLLM that really generates.

    make .venv-harnesses/ready
    pytest tests/real/test_harnesses.py --generating-vllm URL

The server must serve SmolLM2-135M-Instruct as "smol".
"""

import json
import os
import shlex
import sys

import pytest

from admission.testing.simulator import MODEL
from tests.support.proxy import ROOT, Endpoint, run
from tests.test_docs import COMMANDS

BIN = ROOT / ".venv-harnesses/bin"
# Only the second and the fourth are long.
ROWS = [
    {"id": f"r{n}", "q": f"Parcel {n} " + f"went to town {n} " * (12 if n % 2 else 1), "a": n % 2}
    for n in range(4)
]
EXAMPLES = [{"id": f"e{n}", "q": f"Box {n} stayed at home", "a": 0} for n in range(3)]
LONG = ["r1", "r3"]
_KINDS = {
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "{{ a }}",
        "generation_kwargs": {"max_gen_toks": 2, "until": ["\n"]},
        "metric_list": [{"metric": "exact_match"}],
    },
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_target": "a",
        "doc_to_choice": ["no", "yes"],
        "metric_list": [{"metric": "acc"}],
    },
}
INSPECT_TASK = """
import json
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, system_message

@task
def parcels():
    rows = map(json.loads, open("data.jsonl"))
    samples = [Sample(input=f"Q: {row['q'][:KEPT]}") for row in rows]
    return Task(samples, solver=[system_message("Be brief."), generate()])
"""
GRADED_TASK = """
import json
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import model_graded_qa

@task
def parcels():
    samples = [Sample(input=json.loads(row)["q"], target="no") for row in open("data.jsonl")]
    grader = get_model("openai-api/proxy/smol", config=GenerateConfig(max_tokens=2))
    return Task(samples, scorer=model_graded_qa(model=grader))
"""
SCRIPT = """
import json, openai
for row in map(json.loads, open("data.jsonl")):
    turns = [{"role": "user", "content": f"Read: {row['q'][-KEPT:]} Late?"}]
    openai.OpenAI().chat.completions.create(model="smol", messages=turns, max_tokens=1)
"""
DECISIONS = """
import json, os, urllib.request
for row in map(json.loads, open("data.jsonl")):
    asked = {"state": {"note": row["q"][:KEPT]}, "questions": {"late": {"type": "noul"}}}
    url = os.environ["TYPESAFE_BASE_URL"] + "/v1/systemone"
    urllib.request.urlopen(url, json.dumps(asked).encode())
"""


@pytest.fixture(scope="module")
def vllm(request):
    return Endpoint(request.config.getoption("--generating-vllm", skip=True))


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in ("data", ROWS), ("examples", EXAMPLES):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def failing(tmp_path, *arguments):
    done = run("run", "--json", "report.json", *arguments, env={"HF_DATASETS_OFFLINE": "1"})
    found = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, found["records"]) == (bool(found["missing"]), len(ROWS)), done.stderr
    return found["missing"]


@pytest.mark.parametrize("examples", [0, 3])
@pytest.mark.parametrize("as_ids", [True, False], ids=["ids", "text"])
@pytest.mark.parametrize("kind", ["generation", "choice", "chat"])
def test_lm_eval(vllm, tmp_path, kind, as_ids, examples):
    _write_task(tmp_path, kind)
    is_chat = kind == "chat" and not as_ids
    model, route = ("local-chat-completions", "chat/") if is_chat else ("local-completions", "")

    def attempt(length, *flags):
        given = (
            f"model=smol,base_url={{url}}/v1/{route}completions,max_length={length},max_retries=1"
        )
        given += "" if is_chat else f",tokenizer={MODEL},tokenized_requests={as_ids}"
        return (
            *("--upstream", vllm.url, *flags, "--against", f"out{length}", "--", BIN / "lm_eval"),
            *("--model", model, "--model_args", given, "--tasks", "parcels", "--include_path", "."),
            *("--num_fewshot", examples, "--log_samples", "--output_path", f"out{length}"),
            *["--apply_chat_template"] * (kind == "chat"),
        )

    assert failing(tmp_path, *attempt(400)) == []
    # Just below the long prompts, so that a cut takes only what comes before the record.
    length = json.loads((tmp_path / "report.json").read_text())["sizes"]["max"] - 3
    if as_ids or kind == "choice":
        assert failing(tmp_path, *attempt(length)) == LONG
    else:  # lm-eval cuts no text that it generates from, so the cap stands for a short context
        done = run("run", *attempt(length, "--cap", length))
        assert (done.returncode, "context_length_exceeded" in done.stdout) == (1, True)


@pytest.mark.parametrize("client", ["inspect", "script", "decisions"])
def test_records_inside_prompts(start, vllm, tmp_path, client):
    inspect = [BIN / "inspect", "eval", "client.py", "--model", "openai-api/proxy/smol"]
    source, command = {
        "inspect": (INSPECT_TASK, [*inspect, "--max-tokens", 2, "--display", "none"]),
        "script": (SCRIPT, [sys.executable, "client.py"]),
        "decisions": (DECISIONS, [sys.executable, "client.py"]),
    }[client]
    flags = start.shim(vllm).flags if client == "decisions" else ("--upstream", vllm.url)
    for kept, expected in (1000, []), (100, LONG):
        (tmp_path / "client.py").write_text(source.replace("KEPT", str(kept)))
        against = "--against", "data.jsonl", "--field", "q"
        assert failing(tmp_path, *flags, *against, "--", *command) == expected


@pytest.mark.parametrize("command", [one for one in COMMANDS if "--against" in one])
def test_the_manuals_commands(vllm, tmp_path, command):
    _write_task(tmp_path, "choice")
    source = INSPECT_TASK if "inspect" in command else SCRIPT
    (tmp_path / "client.py").write_text(source.replace("KEPT", "1000"))
    flags = shlex.split(command.replace("http://127.0.0.1:8000", vllm.url))
    done = run(*flags, env={"PATH": f"{BIN}:{os.environ['PATH']}", "HF_DATASETS_OFFLINE": "1"})
    assert (done.returncode, "read 4 of 4 records whole" in done.stdout) == (0, True), done.stderr


def _lm_eval(folder, examples, length, *flags):
    given = f"model=smol,base_url={{url}}/v1/completions,tokenizer={MODEL},max_length={length}"
    command = [BIN / "lm_eval", "--model", "local-completions", "--model_args", given]
    command += ["--tasks", "parcels", "--include_path", ".", "--num_fewshot", examples]
    return shlex.join(map(str, [*command, "--log_samples", "--output_path", folder, *flags]))


def _report(tmp_path, *arguments):
    run("run", "--json", "report.json", *arguments, env={"HF_DATASETS_OFFLINE": "1"})
    return json.loads((tmp_path / "report.json").read_text())


def test_a_sweep_is_spoilt_by_its_first_run_and_a_limit_is_stated(vllm, tmp_path):
    _write_task(tmp_path, "choice")
    sweep = f"{_lm_eval('out/many', 3, 30)}; {_lm_eval('out/none', 0, 400, '--limit', 2)}"
    found = _report(tmp_path, "--upstream", vllm.url, "--against", "out", "--", "sh", "-c", sweep)
    assert (found["ok"], found["records"], len(found["missing"])) == (False, 6, 4)
    assert all(name.startswith("out/many/") for name in found["missing"])
    assert ("--limit chose 6 of 8" in found["verdict"], found["answers"]) == (True, 0)


@pytest.mark.parametrize("bypasses", [False, True])
def test_inspects_grader_does_not_vouch_for_a_solver_that_goes_around(
    start, vllm, tmp_path, bypasses
):
    (tmp_path / "client.py").write_text(GRADED_TASK)
    # The solver is a stand-in under another name, which the proxy never sees.
    elsewhere = start.vllm()
    elsewhere.model = "solver"
    solver = "openai-api/other/solver" if bypasses else "openai-api/proxy/smol"
    env = {"OTHER_API_KEY": "unused"}
    command = [BIN / "inspect", "eval", "client.py", "--model", solver, "--max-tokens", 2]
    if bypasses:
        command += ["--model-base-url", f"{elsewhere.url}/v1"]
    flags = "--upstream", vllm.url, "--against", "data.jsonl"
    done = run("run", *flags, "--", *command, "--display", "none", env=env)
    found = done.returncode, "No request for `solver`" in done.stdout
    assert found == (bypasses, bypasses), done.stdout + done.stderr


def _write_task(tmp_path, kind):
    files = {"data_files": {"test": "data.jsonl", "train": "examples.jsonl"}}
    task = {
        "task": "parcels",
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
    }
    task |= {"fewshot_split": "train", "doc_to_text": "Q: {{ q }}\nA:"}
    (tmp_path / "parcels.yaml").write_text(
        json.dumps(task | _KINDS.get(kind, _KINDS["generation"]))
    )
