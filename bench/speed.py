"""`make bench`: one run, written into docs/performance.md.

Its one argument, if any, is the address of a vLLM that runs all-MiniLM-L6-v2.
"""

import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack

from matplotlib import rc_context
from matplotlib.figure import Figure

from admission.testing.simulator import MODEL
from bench import (
    busy,
    embedding,
    files,
    first_token,
    footprint,
    heavy,
    histories,
    ollama_work,
    searching,
    streams,
    throughput,
)
from bench.latency import added_to_chat, added_to_decision, chat, one_call_per_question, post, race
from bench.pages import Row, compared, machine, publish, table
from bench.processes import ROOT, SHIM, Server, proxy, python
from bench.text import Writer

_TOKENS = 30_000
_ROUNDS = 21
# Room for ten times the usual record.
_MODEL_LEN = 400_000
_LOCAL = ("--tokenizer", MODEL)


def main(embedding_vllm: str | None = None) -> None:
    if missing := [tool for tool in ("nginx", "wrk") if not shutil.which(tool)]:
        raise SystemExit(f"make bench needs {' and '.join(missing)} on PATH")
    writer = Writer()
    with ExitStack() as stack:
        vllm = stack.enter_context(_real_vllm())
        shim, instant, seeing = (
            stack.enter_context(python("-m", "bench.stubs", kind, "{port}", vllm.url))
            for kind in ("shim", "instant", "seeing")
        )
        deciding = (shim.url, "--shim", SHIM, "--cap", _MODEL_LEN)
        remote = stack.enter_context(proxy(*deciding))
        local = stack.enter_context(proxy(*deciding, *_LOCAL))
        chatting = stack.enter_context(proxy(instant.url, *_LOCAL))
        contenders = {
            "serial": one_call_per_question(vllm, 8),
            "remote": added_to_decision(remote, shim, 8),
            "remote 32": added_to_decision(remote, shim, 32),
            "local": added_to_decision(local, shim, 8),
            "one call": lambda text: post(vllm, "/tokenize", chat(text)),
            "local chat": added_to_chat(chatting, instant),
        }
        ms = race({name: (one, _TOKENS) for name, one in contenders.items()}, writer, _ROUNDS)
        latency = [*_latency(ms), *histories.measure(vllm, instant, writer)]
        small = throughput.measure(vllm, writer)
        chunks = streams.measure(instant)
        processor = [*_processor(small, chunks), busy.short_of_processor(seeing)]
        search, search_start = searching.measure(instant, writer)
        commands = [files.long_data_set(vllm, writer), files.long_ledger(), search]
        costs = [
            *footprint.at_rest(shim),
            search_start,
            busy.held_streams(seeing),
            *heavy.measure(vllm, instant, writer),
            *footprint.hostile(shim, writer),
            *footprint.stall(chatting, writer),
        ]
    with_a_model = [*first_token.measure(writer), *ollama_work.measure(writer)]
    if embedding_vllm:
        with_a_model += embedding.measure(embedding_vllm, writer)

    beside = ["The proxy", "Baseline", "Ratio"]
    sections = [
        f"These were measured on {machine()}, with vLLM 0.35 and SmolLM2's tokenizer.\n",
        "![Added latency and processor time](performance.svg)\n",
        table(["Added latency", *beside], latency),
        table(["Processor time", *beside], processor),
        _capacity(small["proxy"], chunks["proxy"]),
        table(["With a model that runs", *beside], with_a_model),
        table(["Commands", *beside], commands),
        table(["Memory and heavy traffic", "Measured"], costs),
    ]
    publish("performance.md", "\n".join(sections))
    _draw(ms, small)


def _real_vllm() -> Server:
    launch = (
        ROOT / ".venv-vllm/bin/vllm",
        "launch",
        "render",
        MODEL,
        "--max-model-len",
        _MODEL_LEN,
    )
    env = {
        "VLLM_TARGET_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    }
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    return Server(
        *launch, *tools, "--host", "127.0.0.1", "--port", "{port}", ready="/health", env=env
    )


def _latency(ms: dict[str, float]) -> Iterator[Row]:
    decision, serial = "A decision of 30,000 tokens and 8 questions", "a call for each question"
    yield compared(decision, ms["remote"], serial, ms["serial"])
    yield compared("The same, `--tokenizer`", ms["local"], serial, ms["serial"])
    yield compared(
        "The same with 32 questions and no `--tokenizer`",
        ms["remote 32"],
        "8 questions",
        ms["remote"],
    )
    one_call = "one `/tokenize` call"
    yield compared(
        "A chat of 30,000 tokens, `--tokenizer`", ms["local chat"], one_call, ms["one call"]
    )


def _processor(small: dict[str, float], chunks: dict[str, float]) -> Iterator[Row]:
    relay = "bare aiohttp relay"
    yield compared("A streamed chunk", chunks["proxy"], relay, chunks["relay"], "µs")
    yield compared(
        "A 1 kB chat, `--tokenizer` and `--ledger`", small["proxy"], relay, small["relay"]
    )


def _capacity(request_ms: float, chunk_microseconds: float) -> str:
    requests = round(1000 / request_ms, -1)
    chunks = round(1_000_000 / chunk_microseconds, -3)
    return (
        f"So one process carries about {requests:,.0f} such chats or {chunks:,.0f} streamed chunks "
        "a second for each core of this machine.\n"
    )


def _draw(ms: dict[str, float], small: dict[str, float]) -> None:
    panels = {
        "Added latency at 30,000 tokens (ms)": [
            ("8 questions, one call each", ms["serial"], False),
            ("8 questions, proxy with /tokenize", ms["remote"], True),
            ("8 questions, proxy with --tokenizer", ms["local"], True),
            ("chat, one /tokenize call", ms["one call"], False),
            ("chat, proxy with --tokenizer", ms["local chat"], True),
        ],
        "Processor time for a 1 kB chat (ms)": [
            ("nginx, no count", small["nginx"], False),
            ("bare aiohttp relay, no count", small["relay"], False),
            ("proxy with --tokenizer and --ledger", small["proxy"], True),
        ],
    }
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    for axes, (title, bars) in zip(
        figure.subplots(2, height_ratios=[5, 3]), panels.items(), strict=True
    ):
        names, values, ours = zip(*reversed(bars), strict=True)
        drawn = axes.barh(names, values, color=["#1f6feb" if one else "#afb8c1" for one in ours])
        axes.bar_label(drawn, [f"{one:,.{(one < 10) + (one < 1)}f}" for one in values], padding=3)
        axes.set_title(title, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.12)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(ROOT / "docs/performance.svg", metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
