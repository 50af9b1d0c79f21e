"""The command line. A command's module is imported only when it runs, for a quick start."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from admission import __version__
from admission.config.settings import Settings, flag_of
from admission.config.sources import load_settings, unknown_variables
from admission.errors import BadSetting
from admission.logs import log, printable

_PROGRAM = "admission-proxy"
_ABOUT = """\
A reverse proxy for vLLM and decision shims. It counts every prompt as the server
will, and refuses with a 422 what the server would otherwise trim in silence.

  admission-proxy --cap 32000 --upstream http://127.0.0.1:8000
  admission-proxy --cap 32000 --upstream http://127.0.0.1:8741 --shim path/to/shim.py

other commands, each with its own --help:
  demo        show a trimmed record and its refusal, on a simulated vLLM
  check FILE  list the requests in a JSON Lines file that would be refused
  doctor      test the chain of servers, and say which flag mends what is wrong"""
_COMMANDS = {
    "demo": "Show a record trimmed by a shim and refused by the proxy, on a simulated vLLM.",
    "check": "List the requests in a JSON Lines file that would be refused. None is run.\n"
    "Exit status: 0 for no refusal, 1 for a refused or bad line, 2 if it could not check.",
    "doctor": "Test the shim, vLLM, the tokenizer and the limits, with one tiny real request.\n"
    "Exits 0 if all is well, and 1 if not.",
}
_SOURCES = """\
Any setting can be given in three ways: --total-cap overrides the variable
ADMIT_TOTAL_CAP, which overrides total-cap in the --config file."""
# Each heading of --help, by the setting that it starts at.
_HEADINGS = {
    "cap": "input limits",
    "upstream": "the servers behind",
    "shim": "the decision shim",
    "warmup_prompt_lens": "output limits",
    "logits_processor_pattern": "guards",
    "host": "serving",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadSetting(f"{message}; see {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        command, options = parse_arguments(sys.argv[1:] if argv is None else argv)
        return _run(command, options)
    except BadSetting as error:
        print(f"{_PROGRAM}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would flush the closed pipe again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the options given to it."""
    command = argv[0] if argv and argv[0] in _COMMANDS else "serve"
    parser = _Parser(
        prog=_PROGRAM if command == "serve" else f"{_PROGRAM} {command}",
        usage="%(prog)s FILE [flags]" if command == "check" else "%(prog)s [flags]",
        description=_COMMANDS.get(command, _ABOUT),
        epilog=None if command == "demo" else _SOURCES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"{_PROGRAM} {__version__}")
    if command == "check":
        add("file", metavar="FILE", help="request bodies or an OpenAI batch; - is standard input")
        add("--route", metavar="PATH", help="the route of every line (default: by its shape)")
        add("--json", action="store_true", dest="as_json", help="print one verdict a line")
    if command == "demo":
        add("--keep", action="store_true", help="go on serving, and print curl lines to try")
    else:
        add("--config", metavar="FILE", help="a TOML file of settings")
        _add_settings(parser)
    options, unknown = parser.parse_known_args(argv if command == "serve" else argv[1:])
    if unknown:
        # Only the first word: what follows a mistyped --api-key is a key.
        parser.error(f"unknown argument {unknown[0].partition('=')[0]}")
    return command, vars(options)


def settings_from(options: dict[str, Any]) -> Settings:
    config = options.get("config") or os.environ.get("ADMIT_CONFIG")
    flags = {name: value for name, value in options.items() if name in Settings.model_fields}
    return load_settings(flags, Path(config) if config else None)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    for name, field in Settings.model_fields.items():
        if name in _HEADINGS:
            add = parser.add_argument_group(_HEADINGS[name]).add_argument
        text = field.description or ""
        if field.annotation is bool:
            add(flag_of(name), dest=name, action="store_true", help=text)
            continue
        if field.default not in (None, ()):
            text += f" (default: {field.default})"
        action = "append" if name == "pass_" else "store"
        add(flag_of(name), dest=name, action=action, metavar=field.title, help=text)


def _run(command: str, options: dict[str, Any]) -> int:
    if command == "demo":
        from admission.commands.demo import demo

        return uvloop.run(demo(keep=options.get("keep", False)))
    if unknown := unknown_variables():
        log("warning", "unknown_variables", ignored=unknown)
    settings = settings_from(options)
    if command == "check":
        from admission.commands.check import check

        as_json = options.get("as_json", False)
        return uvloop.run(check(settings, options["file"], options.get("route"), as_json=as_json))
    if command == "doctor":
        from admission.commands.doctor import doctor

        return uvloop.run(doctor(settings))
    from admission.server.lifecycle import serve

    uvloop.run(serve(settings))
    return 0
