"""The command line. A command's module is imported only when it runs, for a quick start."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from admission import __version__, system
from admission.config.settings import Settings, flag_of
from admission.config.sources import load_settings, unknown_variables
from admission.core.errors import BadSetting
from admission.logs import log, printable, set_level

_PROGRAM = "admission-proxy"
# A progress bar hides it.
_SHOW_CURSOR = b"\x1b[?25h\n"
_ABOUT = """\
A reverse proxy for model servers that cut long input in silence. It counts every
prompt as the server will, and refuses with a 422 whatever the server would cut.

  admission-proxy --upstream http://127.0.0.1:8000     in front of vLLM
  admission-proxy --upstream http://127.0.0.1:11434    in front of Ollama

There are four other commands, each with its own --help:
  doctor          Test the server and the settings, and say how to mend a fault.
  check FILE      List the records of a data set that would be refused.
  report LEDGER   Say whether every prompt of a recorded run was answered whole.
  demo            Show a cut and its refusal, on a simulated server."""
_COMMANDS = {
    "serve": _ABOUT,
    "demo": "Show a record that a shim cuts and the proxy refuses, on a simulated vLLM.",
    "check": "List the records of a data set that would be refused. None is answered.\n"
    "It exits 0 if all fit, 1 if any is refused or unreadable, and 2 if it could not check.",
    "report": "Say whether every prompt of a run was answered whole, from the run's --ledger.\n"
    "It exits 0 if so, 1 if not, and 2 if it could not read its input.",
    "doctor": "Test the server, the tokenizer and the limits, with one tiny real request.\n"
    "It exits 0 if all is well, and 1 if not.",
}
_SOURCES = """\
Any setting can be given in three ways. The flag --total-cap overrides the variable
ADMIT_TOTAL_CAP, which overrides the key total-cap in the --config file."""
# Each heading of --help, by the setting that it starts at.
_HEADINGS = {
    "upstream": "the server behind",
    "cap": "input limits",
    "shim": "the decision shim",
    "warmup_prompt_lens": "output limits",
    "on_count_mismatch": "guards and evidence",
    "host": "serving",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadSetting(f"{message}; see {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        command, options = parse_arguments(sys.argv[1:] if argv is None else argv)
        status = _run(command, options)
        sys.stdout.flush()
    except BadSetting as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Python would flush what is left again at the exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        return _fail(f"cannot go on: {error.strerror or error}")
    return status


def _fail(message: str) -> int:
    print(f"{_PROGRAM}: {printable(message)}", file=sys.stderr)
    return 2


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the options given to it."""

    def command(name: str, operands: str = "", **how: Any) -> argparse.ArgumentParser:
        made = commands.add_parser(
            name,
            usage=f"%(prog)s {operands}[flags]",
            description=_COMMANDS[name],
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            **how,
        )
        made.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
        return made

    parser = _Parser(prog=_PROGRAM)
    commands = parser.add_subparsers(dest="command")
    _add_settings(command("serve", prog=_PROGRAM))
    (doctor := command("doctor")).add_argument("--model", metavar="NAME", help="Model to test")
    _add_settings(doctor)
    add = command("demo").add_argument
    add("--keep", action="store_true", help="Go on serving, and print curl lines to try.")

    add = (check := command("check", "FILE ")).add_argument
    formats = "JSON Lines, a JSON array, CSV, TSV or Parquet; - is standard input."
    add("file", metavar="FILE", help=f"The data set, as {formats}")
    add("--json", action="store_true", dest="as_json", help="Print one verdict on each line.")

    add = (report := command("report", "LEDGER... ")).add_argument
    add("ledgers", metavar="LEDGER", nargs="+", help="The run's ledger files, in any order.")
    add("--json", action="store_true", dest="as_json", help="Print the report as JSON.")
    add("--html", metavar="FILE", help="Also write the report as one page of HTML.")
    add("--against", metavar="FILE", help="Name this data set's records that did not arrive.")
    for reads_data in check, report:
        _add_reading(reads_data)
        _add_settings(reads_data)

    named = argv and argv[0] in _COMMANDS
    options, unknown = parser.parse_known_args(argv if named else ["serve", *argv])
    if unknown:
        # Only the first word: what follows a mistyped --api-key is a key.
        commands.choices[options.command].error(f"unknown argument {unknown[0].partition('=')[0]}")
    return options.command, vars(options)


def settings_from(options: dict[str, Any]) -> Settings:
    config = options.get("config") or os.environ.get("ADMIT_CONFIG")
    flags = {name: value for name, value in options.items() if name in Settings.model_fields}
    return load_settings(flags, Path(config) if config else None)


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading a data set").add_argument
    add("--template", metavar="TEXT", help='Make a user message of each row, as in "Read: {text}".')
    add("--id-field", metavar="NAME", help="The field that holds each row's id.")
    add("--route", metavar="PATH", help="The route of every row, if its shape does not tell.")
    add("--model", metavar="NAME", help="Use this model in place of the one that a row names.")
    add("--offline", action="store_true", help="Ask no server, and count with --tokenizer alone.")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _SOURCES
    parser.add_argument("--config", metavar="FILE", help="Read settings from this TOML file.")
    for name, field in Settings.model_fields.items():
        if name in _HEADINGS:
            add = parser.add_argument_group(_HEADINGS[name]).add_argument
        if not (text := field.description):
            continue
        if field.annotation is bool:
            add(flag_of(name), dest=name, action="store_true", help=text)
            continue
        if field.default not in (None, ()):
            text += f" (default: {field.default})"
        action = "append" if field.default == () else "store"
        add(flag_of(name), dest=name, action=action, metavar=field.title, help=text)


def _run(command: str, options: dict[str, Any]) -> int:
    if command == "demo":
        from admission.commands.demo import demo

        return system.run(demo(keep=options.get("keep", False)))
    if command == "serve":
        system.hold_reloads()  # a tokenizer can take long to load
    settings = settings_from(options)
    set_level(settings.log_level)
    if unknown := unknown_variables():
        log("warning", "unknown_variables", ignored=unknown)
    if command == "doctor":
        from admission.commands.doctor import doctor

        return system.run(doctor(settings, options.get("model")))
    if command != "serve":
        return _run_on_files(command, settings, options)
    from admission.server.lifecycle import serve

    system.run(serve(settings, lambda: settings_from(options)))
    return 0


def _run_on_files(command: str, settings: Settings, options: dict[str, Any]) -> int:
    from admission.commands.check import check
    from admission.commands.report import report
    from admission.datasets.records import Reading

    given, as_json = options.get, options.get("as_json", False)
    reading = Reading(given("route"), given("template"), given("id_field"))
    if command == "check":
        how = {"model": given("model"), "offline": given("offline", False), "as_json": as_json}
        work = check(settings, options["file"], reading, **how)
    else:
        ledgers, against = options["ledgers"], given("against")
        work = report(settings, ledgers, against, reading, html=given("html"), as_json=as_json)
    # asyncio's own handler would wait for the next await, and reading a file has none.
    before = signal.signal(signal.SIGINT, _leave_at_once)
    try:
        return system.run(work)
    finally:
        signal.signal(signal.SIGINT, before)


def _leave_at_once(number: int, frame: object) -> None:
    """Unwinding tasks in mid-step would print tracebacks. Nothing here needs to be put away."""
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), _SHOW_CURSOR)
    with contextlib.suppress(OSError, RuntimeError):
        sys.stdout.flush()
    os._exit(128 + number)
