"""`make bench`: one run, written into docs/performance.md."""

import shutil
from contextlib import ExitStack

from matplotlib import rc_context
from matplotlib.figure import Figure

from admission.testing.simulator import MODEL
from bench import first_token, footprint, heavy, ollama_work, searching, streams, throughput
from bench.latency import (
    Contender,
    added_to_chat,
    added_to_decision,
    added_to_history,
    chat,
    counted,
    history,
    one_call_per_question,
    post,
    race,
)
from bench.pages import machine, publish, table, verdict
from bench.processes import ROOT, SHIM, Server, proxy, python
from bench.text import Writer

_TOKENS = 30_000
# With its 100 calls and their framing, the history comes to about 96,000.
_HISTORY_TOKENS = 94_000
_HISTORY_PATHS = ("/v1/chat/completions", "/v1/messages")
_ROUNDS = 21
_GROWTH_ROUNDS = 9
# Room for ten times the usual record.
_MODEL_LEN = 400_000
_LOCAL = ("--tokenizer", MODEL)


def main() -> None:
    if missing := [tool for tool in ("nginx", "wrk") if not shutil.which(tool)]:
        raise SystemExit(f"make bench needs {' and '.join(missing)} on PATH")
    writer = Writer()
    with ExitStack() as stack:
        vllm = stack.enter_context(_real_vllm())
        shim, instant = (
            stack.enter_context(python("-m", "bench.stubs", kind, "{port}", vllm.url))
            for kind in ("shim", "instant")
        )
        deciding = (shim.url, "--shim", SHIM, "--cap", _MODEL_LEN)
        remote = stack.enter_context(proxy(*deciding))
        local = stack.enter_context(proxy(*deciding, *_LOCAL))
        chatting = stack.enter_context(proxy(instant.url, "--cap", _MODEL_LEN, *_LOCAL))
        contenders = {
            "serial": one_call_per_question(vllm, 8),
            "remote": added_to_decision(remote, shim, 8),
            "remote 32": added_to_decision(remote, shim, 32),
            "local": added_to_decision(local, shim, 8),
            "one call": lambda text: post(vllm, "/tokenize", chat(text)),
            "local chat": added_to_chat(chatting, instant),
        }
        ms = race({name: (one, _TOKENS) for name, one in contenders.items()}, writer, _ROUNDS)
        ms |= _histories(instant, writer)
        growth = _growth({"`/tokenize`": remote, "`--tokenizer`": local}, shim, vllm, writer)
        small = throughput.measure(vllm, writer)
        chunks = streams.measure(instant)
        loads = [*heavy.measure(vllm, instant, writer), *searching.measure(instant, writer)]
        costs = [
            *footprint.at_rest(shim),
            *footprint.hostile(shim, writer),
            *footprint.stall(chatting, writer),
            *footprint.long_file(vllm, writer),
            *footprint.long_ledger(),
        ]
    comparisons = [
        *_comparisons(ms, small, chunks),
        *first_token.measure(writer),
        *ollama_work.measure(writer),
    ]
    sections = [
        f"Measured on {machine()}, with vLLM 0.35 and SmolLM2's tokenizer.\n",
        "![Added latency and processor time](performance.svg)\n",
        table(["Work", "The proxy", "Against", "Ratio", "Target"], comparisons),
        table(["Heavy traffic", "Measured", "Target"], loads),
        table(["Ten times", "Counted by", "Added latency", "Peak memory"], growth),
        table(["Cost", "Measured"], costs),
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


def _histories(instant: Server, writer: Writer) -> dict[str, float]:
    with proxy(instant.url, "--cap", _MODEL_LEN) as remote, proxy(instant.url, "--agent") as local:
        contenders = {}
        for path in _HISTORY_PATHS:
            payload = history(writer.tokens(_HISTORY_TOKENS), path)
            if counted(local, path, payload) != counted(remote, path, payload):
                raise RuntimeError(f"the two counts of a history differ on {path}")
            for how, server in ("local", local), ("remote", remote):
                contenders[f"{how} {path}"] = (
                    added_to_history(server, instant, path),
                    _HISTORY_TOKENS,
                )
        return race(contenders, writer, _ROUNDS)


def _growth(
    proxies: dict[str, Server], shim: Server, vllm: Server, writer: Writer
) -> list[list[str]]:
    def tenfold(usual: Contender, larger: Contender, tokens: int) -> str:
        ms = race({"usual": (usual, _TOKENS), "larger": (larger, tokens)}, writer, _GROWTH_ROUNDS)
        return f"{ms['larger']:.1f} ms, {ms['larger'] / ms['usual']:.1f}x"

    rows = []
    for how, server in proxies.items():
        memory, usual = server.peak_megabytes(), added_to_decision(server, shim, 8)
        for what, count, tokens in ("the questions", 80, _TOKENS), ("the record", 8, 10 * _TOKENS):
            time = tenfold(usual, added_to_decision(server, shim, count), tokens)
            peak = server.peak_megabytes()
            rows.append([what, how, time, f"{peak:.0f} MB, {peak / memory:.1f}x"])
    one_call = one_call_per_question(vllm, 1)
    return [
        *rows,
        [
            "the record",
            "one `/tokenize` call, no proxy",
            tenfold(one_call, one_call, 10 * _TOKENS),
            "",
        ],
    ]


def _comparisons(
    ms: dict[str, float], small: dict[str, float], chunks: dict[str, float]
) -> list[list[str]]:
    def less(work: str, ours: str, theirs: str, named: str, target: int) -> list[str]:
        ratio = ms[theirs] / ms[ours]
        reached = verdict(f"{target}x less", ratio >= target)
        return [
            work,
            f"{ms[ours]:.1f} ms",
            f"{named}: {ms[theirs]:.0f} ms",
            f"{ratio:.1f}x less",
            reached,
        ]

    serial = "one call per question"
    more, per_chunk = ms["remote 32"] / ms["remote"], chunks["proxy"] / chunks["relay"]
    histories = [
        less(
            f"A 96,000-token agent history on `{path}`, `--agent`",
            f"local {path}",
            f"remote {path}",
            "counted by vLLM",
            20,
        )
        for path in _HISTORY_PATHS
    ]
    return [
        less("30,000 tokens, 8 questions, `/tokenize`", "remote", "serial", serial, 5),
        [
            "The same with 32 questions",
            f"{ms['remote 32']:.1f} ms",
            "8 questions",
            f"{more:.2f}x",
            verdict("at most 2x", more <= 2),
        ],
        less("30,000 tokens, 8 questions, `--tokenizer`", "local", "serial", serial, 100),
        less(
            "A 30,000-token chat, `--tokenizer`",
            "local chat",
            "one call",
            "one `/tokenize` call",
            15,
        ),
        *histories,
        [
            "Processor time for each streamed chunk",
            f"{chunks['proxy']:.1f} µs",
            f"bare aiohttp relay: {chunks['relay']:.1f} µs",
            f"{per_chunk:.2f}x",
            verdict("at most 1.15x", per_chunk <= 1.15),
        ],
        [
            "Processor time for a 1 kB chat, `--tokenizer` and `--ledger`",
            f"{small['proxy']:.2f} ms",
            f"bare aiohttp relay: {small['relay']:.2f} ms",
            f"{small['proxy'] / small['relay']:.1f}x",
            verdict("under 1 ms", small["proxy"] < 1),
        ],
    ]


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
    main()
