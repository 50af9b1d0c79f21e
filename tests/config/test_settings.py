import os

import pytest
from admission.shim import reference_shim

from admission.commands.arguments import parse_arguments, settings_from
from admission.config.spyre import read_hardware
from admission.core.limits import Shape
from tests.support.inprocess import run

PROMPT_LENS, NEW_TOKENS = "VLLM_SPYRE_WARMUP_PROMPT_LENS", "VLLM_SPYRE_WARMUP_NEW_TOKENS"


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ADMIT_")]:
        monkeypatch.delenv(name)


def settings(*flags):
    return settings_from(parse_arguments([str(flag) for flag in flags])[1])


def test_a_flag_wins_over_a_variable_and_that_over_the_file(tmp_path, monkeypatch):
    config = tmp_path / "proxy.toml"
    config.write_text("cap = 1\ntotal-cap = 1\nmax_inflight = 1\nupstream = 'file:1'")
    for name, value in {"CAP": "2", "TOTAL_CAP": "2", "UP": "old:2", "MAX_INFLIGHT": ""}.items():
        monkeypatch.setenv(f"ADMIT_{name}", value)
    found = settings("--config", config, "--cap", 3)
    assert (found.cap, found.total_cap, found.max_inflight) == (3, 2, 1)
    assert (found.upstream, found.source_of("upstream")) == ("http://old:2", "ADMIT_UP")
    monkeypatch.setenv("ADMIT_UPSTREAM", "http://new:2/")
    assert settings().upstream == "http://new:2"
    assert settings("--upstream", "flag:3").upstream == "http://flag:3"


def test_lists_switches_and_sizes_read_alike_from_every_source(tmp_path, monkeypatch):
    config = tmp_path / "proxy.toml"
    lines = [
        "pass = ['/a', '/b']",
        "",
        "warmup-prompt-lens = [64, 128]",
        "shadow = true",
        "max-body-bytes = 2048",
        "port = 1",
    ]
    config.write_text("\r\n".join(lines), encoding="utf-8-sig")
    from_file = settings("--config", config)
    from_flags = settings(
        *[
            "--pass",
            "/a",
            "--pass",
            "/b",
            "--warmup-prompt-lens",
            "64,128",
            "--shadow",
            "--max-body-bytes",
            "2KiB",
            "--port",
            "1",
        ]
    )
    variables = {
        "PASS": "/a,/b",
        "WARMUP_PROMPT_LENS": "64, 128",
        "SHADOW": "1",
        "MAX_BODY_BYTES": "2048",
        "PORT": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"ADMIT_{name}", value)
    assert from_file.model_dump() == from_flags.model_dump() == settings().model_dump()
    assert (from_file.pass_, from_file.warmup_prompt_lens) == (("/a", "/b"), (64, 128))


@pytest.mark.parametrize(
    ("flags", "env", "shapes", "block_size"),
    [
        ("", {}, [], None),
        ("", {PROMPT_LENS: "64,128", NEW_TOKENS: "9,8"}, [(64, 9), (128, 8)], None),
        ("", {PROMPT_LENS: "128"}, [(128, 20)], None),
        ("--warmup-new-tokens 5", {}, [(64, 5)], None),
        ("--warmup-new-tokens 5", {PROMPT_LENS: "128", NEW_TOKENS: "9"}, [(128, 5)], None),
        ("", {PROMPT_LENS: "128", "VLLM_SPYRE_USE_CB": "1"}, [], 64),
        ("", {PROMPT_LENS: "128", "VLLM_SPYRE_USE_CB": "0"}, [(128, 20)], None),
        ("--warmup-new-tokens 5", {"VLLM_SPYRE_USE_CB": "1"}, [(64, 5)], None),
        ("--block-size 32", {PROMPT_LENS: "128"}, [], 32),
    ],
)
def test_spyres_variables(flags, env, shapes, block_size):
    hardware = read_hardware(settings(*flags.split()), env)
    assert (hardware.shapes, hardware.block_size) == (
        tuple(Shape(*one) for one in shapes),
        block_size,
    )


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        ("--cap 0", {}, "--cap: "),
        ("", {"ADMIT_CAP": "many"}, "ADMIT_CAP: "),
        ("", {"ADMIT_UP": "ftp://host"}, "ADMIT_UP: "),
        ("--capp 1", {}, "--capp"),
        ("--refusal-status 418", {}, "400 or 422"),
        ("--refusal-status high", {}, "400 or 422"),
        ("--upstream http://host:1/v1", {}, "give only http://host:1"),
        ("--upstream http://user:SECRET@host", {}, "--upstream-api-key"),
        ("--api-key SECRETé", {}, "--api-key: "),
        ("--apikey SECRET", {}, "--apikey"),
        ("--logits-processor-pattern (", {}, "regular expression"),
        ("--warmup-prompt-lens 64,128", {}, "2 and 1 values"),
        ("", {PROMPT_LENS: "sixty"}, PROMPT_LENS),
        ("--block-size 64 --warmup-new-tokens 5", {}, "exclude each other"),
        ("--shim absent.py", {}, "absent.py"),
        (f"--shim {os.__file__}", {}, "not a decision shim"),
        (f"--shim {reference_shim.__file__} --shim-config {os.__file__}", {}, "--shim-config: "),
        ("--tokenizer /no/such/folder", {}, "no such folder"),
        ("--config absent.toml", {}, "absent.toml"),
    ],
)
def test_a_bad_setting_stops_the_start_with_one_line(flags, env, named):
    done = run(*flags.split(), env=env)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert named in done.stderr
    assert "SECRET" not in done.stderr


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"totalcap = 1", "did you mean 'total-cap'"),
        (b"cap = true", "expected a number"),
        (b"cap = ", "line 1"),
        (b"cap = 'all'", "or auto"),
        (b"[clients.a]\ncap = 1", "a.key: Field required"),
        (b"[clients.a]\nkey = 'k'\ncaps = 1", "a.caps"),
        (b"[clients.a]\nkey = 'k'\n[clients.b]\nkey = 'k'", "a key of its own"),
        (b"logits-processor-pattern = 'a{99999999999999}'", "regular expression"),
        (rb'ledger = "a\u0000b"', "NUL"),
        (rb'host = "a\u0000b"', "NUL"),
        (b"ssl-certfile = 'absent.pem'", "--ssl-certfile"),
        (b"ledger = '/no/such/folder/run.jsonl'", "--ledger: cannot open"),
        ("cap = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, content, named):
    (tmp_path / "proxy.toml").write_bytes(content + b"\n")
    done = run(env={"ADMIT_CONFIG": str(tmp_path / "proxy.toml")})
    assert (done.returncode, named in done.stderr) == (2, True)
