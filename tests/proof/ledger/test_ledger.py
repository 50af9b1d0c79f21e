"""What the proxy writes to a ledger, and what `report` makes of it."""

import asyncio
import gzip
import json
import signal
import threading

import pytest

from admission.proof.ledger import scribe
from admission.proof.ledger.writer import Writer
from admission.testing.simulator import MODEL
from tests.support.inprocess import run
from tests.support.proxy import PATIENCE, eventually
from tests.support.requests import CHAT, COMPLETIONS, DATA, SYSTEM_ONE, chat, completion, decision
from tests.support.servers import tokenizer, words
from tests.support.wire import IDS, Generation, raw_post

SAMPLE = DATA / "ledger-v1.jsonl"
OUTCOMES = ("whole", "refused", "unanswered", "shadowed", "uncounted", "mismatched")


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def recording(serve, vllm, ledger):
    return lambda *flags, behind=vllm: serve(behind, "--cap", 100, "--ledger", ledger, *flags)


def entries(path, kind):
    return [line for line in map(json.loads, path.read_text().splitlines()) if line["type"] == kind]


def report_now(*arguments):
    done = run("report", *arguments, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0 if found["ok"] else 1, "")
    return found | {"outcomes": {name: found[name] for name in OUTCOMES if found[name]}}


async def report(*arguments):
    """The command runs a loop of its own, so it needs another thread."""
    return await asyncio.to_thread(report_now, *arguments)


async def test_it_holds_the_run_and_each_request_but_no_text_and_no_key(recording, ledger):
    proxy = await recording("--api-key", "SECRET-KEY")
    headers = {"X-Api-Key": "SECRET-KEY", "X-Request-Id": "r1"}
    await proxy.post(COMPLETIONS, completion(["SECRET a", "a"]), headers)
    await proxy.post("/tokenize", completion("SECRET"), headers)
    await proxy.post(f"/admission/check{CHAT}", chat(), headers)
    setup, (request,), (result,) = (entries(ledger, kind) for kind in ("run", "request", "result"))
    assert (setup[-1]["version"], setup[-1]["server"]) == (3, "vllm")
    assert (setup[-1]["models"], setup[-1]["limits"]["cap"]) == ({"smol": 8192}, 100)
    assert (request["id"], request["verdict"], len(request["prompts"])) == ("r1", "admitted", 2)
    assert (result["billed"], result["answers"]) == (request["total"], 2)
    assert (request["model"], setup[-1]["due"]) == ("smol", [])
    assert "SECRET" not in ledger.read_text()


async def test_a_retried_prompt_counts_once_whatever_its_sampling(recording, ledger, vllm):
    proxy = await recording("--default-max-tokens", 5)
    assert (await proxy.post(CHAT, chat(max_tokens=9000))).status == 422
    vllm.answer(CHAT, {}, 500)
    await proxy.post(CHAT, chat(temperature=1))
    assert (await report(ledger))["outcomes"] == {"refused": 1}
    vllm.instead.clear()
    for seed in range(2):
        await proxy.post(CHAT, chat(seed=seed, stream=bool(seed)))
    found = await report(ledger)
    assert (found["ok"], found["outcomes"], found["requests"]) == (True, {"whole": 1}, 4)


@pytest.mark.parametrize(
    ("flags", "answer", "size", "outcome"),
    [
        ((), None, 130, "refused"),
        ((), ({}, 500), 9, "unanswered"),
        ((), (b'data: {"choices": []}\n\n', 200, "text/event-stream"), 9, "unanswered"),
        (("--shadow",), None, 130, "shadowed"),
        (("--pass", COMPLETIONS), None, 9, "uncounted"),
        ((), ({"usage": {"prompt_tokens": 8}},), 9, "mismatched"),
    ],
    ids=range(6),
)
async def test_each_way_of_spoiling_a_run(recording, ledger, vllm, flags, answer, size, outcome):
    proxy = await recording(*flags)
    await proxy.post(CHAT, chat())
    if answer:
        vllm.answer(COMPLETIONS, *answer)
    await proxy.post(COMPLETIONS, completion(words(size)))
    found = await report(ledger)
    assert (found["ok"], found["outcomes"]) == (False, {"whole": 1, outcome: 1})
    assert [(one["tokens"], one["over"]) for one in found["refusals"]] == (
        [(130, 30)] if outcome == "refused" else []
    )


async def test_a_retry_after_a_503_mends_the_run(serve, start, ledger):
    vllm = start.vllm(start=False)
    proxy = await serve(vllm, "--ledger", ledger, ready=False)
    assert (await proxy.post(CHAT, chat())).status == 503
    await proxy.post("/tokenize", completion())
    assert (await report(ledger))["outcomes"] == {"unanswered": 1}
    vllm.start()
    await (await proxy.wait_ready()).post(CHAT, chat())
    assert (await report(ledger))["ok"]


async def test_only_against_can_show_that_an_overloaded_request_came_again(
    recording, ledger, tmp_path
):
    proxy = await recording()
    proxy.app.capacity.max_requests = 0
    assert (await proxy.post(CHAT, chat())).code == "overloaded"
    proxy.app.capacity.max_requests = 1
    await proxy.post(CHAT, chat())
    (tmp_path / "data.jsonl").write_text(json.dumps(chat()))
    assert not (await report(ledger))["ok"]
    assert (await report(ledger, "--against", tmp_path / "data.jsonl"))["ok"]


async def test_against_names_the_records_that_the_client_cut(recording, ledger, tmp_path, vllm):
    rows = {"short": words(9), "as ids": words(10), "cut": words(80), "cut ids": words(81)}
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"n": name, "q": text}) for name, text in rows.items()))
    proxy, encode = await recording(), tokenizer(MODEL).encode
    await proxy.post(CHAT, chat(f"Read: {rows['short']}", temperature=0.3))
    await proxy.post(COMPLETIONS, completion(f"Read: {rows['cut']}"[-60:], max_tokens=1))
    ids = [encode(f"Read: {rows[name]}")[-50:] for name in ("as ids", "cut ids")]
    await proxy.post(COMPLETIONS, completion(ids, max_tokens=1))
    assert (await report(ledger))["ok"]
    against = (ledger, "--against", data, "--template", "Read: {q}", "--id-field", "n")
    for counted_by in ("--tokenizer", MODEL), ("--upstream", vllm.url):
        found = await report(*against, *counted_by)
        assert (found["ok"], found["missing"]) == (False, ["cut", "cut ids"])
    assert "token ids" in (await report(*against))["warnings"][0]


async def test_against_matches_decisions_and_whole_conversations(
    recording, start, vllm, ledger, tmp_path
):
    proxy = await recording("--cap", 300, behind=start.shim(vllm))
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    rows = [
        decision(questions=3),
        decision("Other."),
        chat(messages=turns),
        chat(messages=turns[1:]),
    ]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    await proxy.post(SYSTEM_ONE, rows[0])
    await proxy.post(CHAT, rows[3])
    found = await report(ledger, "--against", tmp_path / "data.json")
    assert (found["whole"], found["missing"]) == (4, [2, 3])


@pytest.mark.parametrize(("cut_at", "warned"), [(50, True), (100, False)])
async def test_prompts_that_pile_up_at_one_length_draw_a_warning(recording, ledger, cut_at, warned):
    proxy = await recording()
    prompts = [[n] * min(n, cut_at) for n in range(1, 61)]
    await proxy.post(COMPLETIONS, completion(prompts, max_tokens=1))
    found = await report(ledger)
    assert (found["ok"], "pile up at exactly 50" in str(found["warnings"])) == (True, warned)


async def test_while_it_cannot_be_written_requests_get_503(recording, ledger, vllm):
    proxy = await recording()
    ledger.unlink()
    ledger.symlink_to("/dev/full")
    proxy.app.reopen_ledger()
    reply = await proxy.post(CHAT, chat())
    assert (reply.outcome, "No space left" in reply.message) == ((503, "not_ready"), True)
    assert await proxy.wait_not_ready("ledger")
    assert not vllm.received(CHAT)
    ledger.unlink()
    assert (await (await proxy.wait_ready()).post(CHAT, chat())).status == 200
    assert "lacks 1 of its 2 requests" in str((await report(ledger))["gaps"])


async def test_a_disk_that_stalls_costs_only_the_requests_that_need_it(
    recording, vllm, monkeypatch
):
    proxy, resumed, append = await recording(), threading.Event(), Writer.append
    monkeypatch.setattr(scribe, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(Writer, "append", lambda *given: resumed.wait(PATIENCE) and append(*given))
    for _ in range(2):
        assert "has stalled" in (await proxy.post(CHAT, chat())).message
    statuses = [(await proxy.get(path)).status for path in ("/healthz", "/v1/models", "/readyz")]
    assert (statuses, vllm.received(CHAT)) == ([200, 200, 503], [])
    resumed.set()
    assert (await (await proxy.wait_ready()).post(CHAT, chat())).status == 200


def test_kill_9_loses_no_request_and_a_torn_line_is_tolerated(start, vllm, ledger):
    proxy, generation = start.proxy(vllm, "--ledger", ledger), Generation(vllm)
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        eventually(generation.started.is_set)
        proxy.process.kill()
    with ledger.open("a") as file:
        file.write('{"version":1,"ty')
    assert report_now(ledger)["outcomes"] == {"unanswered": 1}
    vllm.instead.clear()
    start.proxy(vllm, "--ledger", ledger).post(COMPLETIONS, json.loads(IDS) | {"max_tokens": 1})
    found = report_now(ledger)
    assert (found["ok"], found["requests"], "cut short: 1" in found["warnings"][0]) == (
        True,
        2,
        True,
    )


def test_sighup_reopens_it_and_a_request_may_span_two_files(start, vllm, ledger):
    proxy, generation = start.proxy(vllm, "--ledger", ledger), Generation(vllm, stream=False)
    generation.last = b"data: {}\n\ndata: [DONE]\n\n"
    with proxy.socket() as sock:
        sock.sendall(raw_post())
        eventually(generation.started.is_set)
        older = ledger.rename(ledger.with_suffix(".1"))
        proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: proxy.events("reloaded"))
        generation.proceed.set()
        eventually(lambda: entries(ledger, "result"))
    packed = ledger.with_suffix(".gz")
    packed.write_bytes(gzip.compress(older.read_bytes()))
    assert [report_now(*files)["ok"] for files in ([older], [ledger, packed], [older, ledger])] == [
        False,
        True,
        True,
    ]


def test_the_stored_sample_of_version_1_reads_as_it_always_has():
    found = report_now(SAMPLE, "--against", DATA / "ledger-v1-data.jsonl")
    assert found["outcomes"] == {
        "whole": 12,
        "refused": 1,
        "unanswered": 1,
        "uncounted": 1,
        "mismatched": 1,
    }
    assert found["missing"] == ["refused", "unanswered", "uncounted", "mismatched"]
    assert (found["requests"], found["refusals"][0]["over"], found["cap"]) == (12, 30, 300)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda text: text.replace('"version":1', '"version":4'), "version 4"),
        (lambda text: text.replace('"type":"result"', '"type":"result', 1), "is not a line"),
        (lambda text: text.replace('"prompts":', '"other":', 1), "is not a line"),
        (lambda text: json.dumps(chat()), "line 1, is not a line"),
    ],
    ids=range(4),
)
def test_a_damaged_or_newer_file_exits_2(ledger, change, named):
    ledger.write_text(change(SAMPLE.read_text()))
    done = run("report", ledger)
    assert (done.returncode, named in done.stderr) == (2, True)


def test_an_empty_ledger_is_no_pass(ledger):
    ledger.touch()
    assert not report_now(ledger)["ok"]


def test_the_page_stands_alone_and_keeps_a_records_id_as_text(tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps(chat("Unsent", id="<script>\x1b[2J")))
    page = tmp_path / "report.html"
    done = run("report", SAMPLE, "--against", tmp_path / "data.jsonl", "--html", page)
    assert (done.returncode, "  <script>\\x1b[2J: never sent whole\n" in done.stdout) == (1, True)
    assert "They may be the missing records, cut to a limit of the client's own." in done.stdout
    html = page.read_text()
    assert ">This run was not whole</h1>" in html
    assert ("<rect" in html, "&lt;script&gt;\\x1b[2J" in html) == (True, True)
    assert not [outside for outside in ("<script", "src=", "href=", "url(") if outside in html]


def test_a_refusals_lower_bound_is_not_reported_as_an_inexact_count(ledger):
    def warned(verdict):
        line = next(one for one in entries(SAMPLE, "request") if one["verdict"] == verdict)
        lines = [entries(SAMPLE, "run")[-1], line | {"exact": False}]
        ledger.write_text("".join(json.dumps(one) + "\n" for one in lines))
        return any("inexact" in warning for warning in report_now(ledger)["warnings"])

    assert (warned("admitted"), warned("refused")) == (True, False)
