"""The command line's grammar and its help."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from admission import __version__
from admission.config.settings import Settings, flag_of
from admission.config.sources import load_settings
from admission.core.errors import BadSetting

PROGRAM = "admission-proxy"
_ABOUT = """\
A reverse proxy for model servers that cut long input in silence. It counts every
prompt as the server will, and refuses with a 422 whatever the server would cut.

  admission-proxy --upstream http://127.0.0.1:8000     in front of vLLM
  admission-proxy --upstream http://127.0.0.1:11434    in front of Ollama

other commands, each with its own --help:
  run -- COMMAND  Run a benchmark or an agent through the proxy, and report
  doctor          Test the server and the settings, and say how to fix a fault
  check FILE      List the records of a data set that would be refused
  report LEDGER   Say whether every prompt of a past run was read whole
  demo            Show a cut and its refusal, on a simulated server"""
_COMMANDS = {
    "serve": _ABOUT,
    "run": "Start the proxy, run a command through it, and print the report.\n"
    "Unless --port is given, the proxy takes a free port.\n"
    "{url} in the command stands for the proxy's address, and the SDKs' variables point at it.\n"
    "It exits 0 if the command did and the run was whole, 1 if not, and 2 if it could not start.\n"
    "With --agent it sets up codex, claude, opencode or aider for --model, and exits as that did.",
    "demo": "Show a text that a shim cuts and the proxy refuses, on a simulated vLLM.",
    "check": "List the records of a data set that would be refused. None is answered.\n"
    "It exits 0 if all fit, 1 if any is refused or unreadable, and 2 if it could not check.",
    "report": "Say whether every prompt of a run was read whole, from the run's ledger.\n"
    "It exits 0 if so, 1 if not, and 2 if it could not read its input.",
    "doctor": "Test the server, the tokenizer and the limits, with a few tiny real requests.\n"
    "It exits 0 if all is well, and 1 if not.",
}
_USAGES = {"check": "FILE [flags]", "report": "LEDGER... [flags]", "run": "[flags] -- COMMAND..."}
_DATA_FILE = "JSON Lines, JSON, CSV, TSV, Parquet, a folder, or - for stdin"
_VERDICTS_AS_JSON = "One verdict on each line, as JSON"
_SOURCES = """\
Any setting can be given in three ways. The flag --total-cap overrides the variable
ADMIT_TOTAL_CAP, which overrides the key total-cap in the --config file."""
_COMMON = ("upstream", "cap", "agent", "tokenizer", "ledger", "host", "port")
# Each further heading of --help, by the setting that it starts at.
_HEADINGS = {
    "upstream_api_key": "the server behind",
    "max_model_len": "input limits",
    "on_count_mismatch": "guards",
    "default_max_tokens": "output limits",
    "shim": "the decision shim",
    "warmup_prompt_lens": "IBM's Spyre accelerator",
    "ssl_certfile": "serving",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadSetting(f"{message}; see {self.prog} --help")


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Give the command, and the options that were given to it. The default command is `serve`."""
    words = list(argv)
    if not words or words[0] not in _COMMANDS:
        words.insert(0, "serve")
    child: list[str] = []
    if words[0] == "run" and "--" in words:
        separator = words.index("--")
        words, child = words[:separator], words[separator + 1 :]

    command = words[0]
    parser = _parser_for(command)
    options, unknown = parser.parse_known_args(words[1:])
    if unknown:
        # Only the first word is named: what follows a mistyped --api-key is a key.
        parser.error(f"unknown argument {unknown[0].partition('=')[0]}")
    return command, vars(options) | {"child": child}


def settings_from(options: dict[str, Any]) -> Settings:
    """Load the settings, from a command's options and from the other sources."""
    config = options.get("config") or os.environ.get("ADMIT_CONFIG")
    flags = {name: value for name, value in options.items() if name in Settings.model_fields}
    return load_settings(flags, Path(config) if config else None)


def _parser_for(command: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM if command == "serve" else f"{PROGRAM} {command}",
        usage=f"%(prog)s {_USAGES.get(command, '[flags]')}",
        description=_COMMANDS[command],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"{PROGRAM} {__version__}")
    match command:
        case "demo":
            add("--keep", action="store_true", help="Go on serving afterwards")
            return parser  # it takes no settings
        case "doctor":
            add("--model", metavar="NAME", help="Model to test")
        case "check":
            add("file", metavar="FILE", help=_DATA_FILE)
            add("--json", action="store_true", dest="as_json", help=_VERDICTS_AS_JSON)
            add("--model", metavar="NAME", help="Model to use for every row")
            add("--offline", action="store_true", help="Ask no server; count with --tokenizer")
            _add_reading(parser)
        case "report":
            add("ledgers", metavar="LEDGER", nargs="+", help="The run's ledger files, in any order")
            add("--json", action="store_true", dest="as_json", help="The report as JSON")
            # A further word after --against is a ledger.
            _add_reporting(parser, files_after_against=1)
            _add_reading(parser)
        case "run":
            add("--json", metavar="FILE", help="File for the report as JSON")
            _add_reporting(parser, files_after_against="+")
            _add_reading(parser)
    _add_settings(parser)
    return parser


def _add_reporting(parser: argparse.ArgumentParser, files_after_against: int | str) -> None:
    add = parser.add_argument
    add("--html", metavar="FILE", help="File for the report as one page of HTML")
    add(
        "--against",
        metavar="FILE",
        action="extend",
        nargs=files_after_against,
        help="Data set, or lm-eval's samples; repeatable",
    )
    add("--field", metavar="NAME", action="append", help="Field to find in a prompt; repeatable")
    add("--model", metavar="NAME", action="append", help="Model under test; repeatable")


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading a data set").add_argument
    add("--template", metavar="TEXT", help='Prompt to make of each row, as in "Read: {text}"')
    add("--jinja", metavar="TEXT", help="The same in Jinja, as in an lm-eval task")
    add("--questions", metavar="FILE", help="JSON file of questions, to make each row a decision")
    add("--id-field", metavar="NAME", help="Field that holds each row's id")
    add("--rows", metavar="PATH", help="Keys that lead to nested rows, as in data.paragraphs")
    add("--no-header", action="store_true", help="No names in the first row; {0} is column one")
    add("--quotes", choices=("standard", "spaced", "none"), help="How a table's quotes are read")
    add("--route", metavar="PATH", help="Route of every row, if its shape does not tell")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _SOURCES
    common = parser.add_argument_group("common settings")
    for name in _COMMON:
        _add_setting(common.add_argument, name)
    common.add_argument("--config", metavar="FILE", help="TOML file of settings")
    group = common
    for name in Settings.model_fields:
        if name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[name])
        if name not in _COMMON:
            _add_setting(group.add_argument, name)


def _add_setting(add: Callable[..., object], name: str) -> None:
    field = Settings.model_fields[name]
    text = field.description
    if text is None:
        return  # it has no flag
    if field.annotation is bool:
        add(flag_of(name), dest=name, action="store_true", help=text)
        return
    is_repeatable = field.default == ()
    if field.default is not None and not is_repeatable:
        text += f" (default: {field.default})"
    action = "append" if is_repeatable else "store"
    add(flag_of(name), dest=name, action=action, metavar=field.title, help=text)
