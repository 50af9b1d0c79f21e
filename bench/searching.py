"""What `run --field` costs over a large data set."""

import json
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bench.latency import chat, post
from bench.pages import Row, compared
from bench.processes import Server, python
from bench.text import Writer

_MANY, _FEW = 100_000, 3_000
_RECORD_BYTES, _REQUESTS = 2000, 300


def measure(instant: Server, writer: Writer) -> tuple[Row, Row]:
    """Give a row for the time that a request takes, and one for the start and the memory."""
    words, chance = writer.words(1_000_000).split(" "), random.Random()
    records = [
        f"{n} " + " ".join(chance.choices(words, k=500))[:_RECORD_BYTES] for n in range(_MANY)
    ]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = {}
        for count in _FEW, _MANY:
            data = Path(folder, f"{count}.jsonl")
            data.write_text("".join(json.dumps({"q": text}) + "\n" for text in records[:count]))
            started = time.perf_counter()
            servers[count] = stack.enter_context(_run(instant, "--against", data, "--field", "q"))
        start_seconds = time.perf_counter() - started
        plain = stack.enter_context(_run(instant))

        added: dict[int, list[float]] = {count: [] for count in servers}
        for _ in range(_REQUESTS):
            for count, server in servers.items():
                body = chat("\n\n".join(chance.sample(records[:count], 5)))
                searched, unsearched = (
                    post(asked, "/v1/chat/completions", body) for asked in (server, plain)
                )
                added[count].append((searched - unsearched) * 1000)
        peak = servers[_MANY].peak_megabytes()
    many, few = (statistics.median(added[count]) for count in (_MANY, _FEW))
    return (
        compared(
            f"Searching a 10 kB request for {_MANY:,} records", many, f"{_FEW:,} records", few
        ),
        [
            f"Starting `run --field` on {_MANY:,} records of 2 kB",
            f"{start_seconds:.1f} s, {peak:.0f} MB at the peak",
        ],
    )


def _run(instant: Server, *flags: object) -> Server:
    settings = "--port", "{port}", "--upstream", instant.url, "--tokenizer", "auto"
    waiting = sys.executable, "-c", "import time; time.sleep(600)"
    return python("-m", "admission", "run", *settings, *flags, "--", *waiting, ready="/readyz")
