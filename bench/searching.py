"""What `run --field` costs over a large data set."""

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.latency import chat, post
from bench.pages import verdict
from bench.processes import Server, python
from bench.text import Writer

_RECORDS, _RECORD_BYTES, _REQUESTS = 100_000, 2000, 300


def measure(instant: Server, writer: Writer) -> Iterator[list[str]]:
    words, chance = writer.words(1_000_000).split(" "), random.Random()
    records = [" ".join(chance.choices(words, k=500))[:_RECORD_BYTES] for _ in range(_RECORDS)]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        data.write_text(
            "".join(json.dumps({"q": f"{n} {one}"}) + "\n" for n, one in enumerate(records))
        )
        started = time.perf_counter()
        with _run(instant, "--against", data, "--field", "q") as searching:
            seconds = time.perf_counter() - started
            with _run(instant) as plain:
                added = []
                for number in range(_REQUESTS):
                    shown = (f"{n} {records[n]}" for n in range(number, _RECORDS, _RECORDS // 5))
                    body = chat("\n\n".join(shown))
                    times = [post(one, "/v1/chat/completions", body) for one in (searching, plain)]
                    added.append((times[0] - times[1]) * 1000)
            peak, ms = searching.peak_megabytes(), statistics.median(added)
    yield [
        f"`run --field` over {_RECORDS:,} records of 2 kB",
        f"starts in {seconds:.1f} s; {peak:.0f} MB; adds {ms:.2f} ms to a 10 kB request",
        verdict("10 s, 1 GB and 1 ms", seconds < 10 and peak < 1000 and ms < 1),
    ]


def _run(instant: Server, *flags: object) -> Server:
    settings = "--port", "{port}", "--upstream", instant.url, "--tokenizer", "auto"
    waiting = sys.executable, "-c", "import time; time.sleep(600)"
    return python("-m", "admission", "run", *settings, *flags, "--", *waiting, ready="/readyz")
