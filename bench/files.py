"""`check` and `report` on long files, beside the least work that either could do."""

import json
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from admission.testing.simulator import MODEL
from bench.histories import Alone
from bench.latency import chat
from bench.pages import Row, compared
from bench.processes import ROOT, Server
from bench.text import Writer

_CHATS = 100_000
_LEDGER_REQUESTS = 1_000_000


def long_data_set(vllm: Server, writer: Writer) -> Row:
    chats = [chat(writer.words(150)) for _ in range(_CHATS)]
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"\n".join(chats))
        file.flush()
        seconds, megabytes = _cost(
            "check", file.name, "--upstream", vllm.url, "--tokenizer", MODEL, "--json"
        )
    alone = sum(map(Alone().seconds_for, chats))
    work = f"`check --tokenizer` on {_CHATS:,} chats of 1 kB, in {megabytes:.0f} MB"
    return compared(work, seconds, "parse, render and tokenize", alone, "s")


def long_ledger() -> Row:
    """The lines of one real request, repeated with other numbers and fingerprints."""
    sample = (ROOT / "tests/data/ledger-v3.jsonl").read_bytes().splitlines()
    run, request, result = map(json.loads, sample[:3])
    del request["records"]
    with tempfile.NamedTemporaryFile("w+") as file:
        print(json.dumps(run | {"due": []}), file=file)
        for number in range(1, _LEDGER_REQUESTS + 1):
            own = {"n": number, "prompts": [secrets.token_hex(16)], "tokens": [number % 9000 + 1]}
            print(
                json.dumps(request | own), json.dumps(result | {"n": number}), sep="\n", file=file
            )
        file.seek(0)
        started = time.perf_counter()
        for line in file:
            json.loads(line)
        parsing = time.perf_counter() - started
        seconds, megabytes = _cost("report", file.name)
    work = f"`report` on {_LEDGER_REQUESTS:,} requests, in {megabytes:.0f} MB"
    return compared(work, seconds, "`json.loads` of each line", parsing, "s")


def _cost(*arguments: str) -> tuple[float, float]:
    """Run a command, and give its seconds and its peak megabytes."""
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "admission", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{arguments[0]} exited {process.returncode}")
    return time.perf_counter() - started, peak / 1e6
