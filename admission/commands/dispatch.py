"""Run the command that was asked for. Its module is imported only then, for a quick start."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from admission.commands.arguments import PROGRAM, parse_arguments, settings_from
from admission.config.settings import Settings
from admission.config.sources import unknown_variables
from admission.core.errors import BadSetting
from admission.runtime import system
from admission.runtime.logs import log, printable, set_level

# A progress bar hides it.
_SHOW_CURSOR = b"\x1b[?25h\n"
# As a shell reports a program that SIGPIPE ended.
_CLOSED_PIPE = 141


def dispatch(argv: Sequence[str]) -> int:
    """Run a command line, and give its exit status."""
    try:
        status = _run(*parse_arguments(argv))
        sys.stdout.flush()
    except BadSetting as error:
        return _fail(str(error))
    except OSError as error:
        # Python would flush what is left again at the exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _CLOSED_PIPE
        return _fail(f"cannot go on: {error.strerror or error}")
    return status


def _fail(message: str) -> int:
    print(f"{PROGRAM}: {printable(message)}", file=sys.stderr)
    return 2


def _run(command: str, options: dict[str, Any]) -> int:
    if command == "demo":
        from admission.commands.demo import demo

        return system.run(demo(keep=options.get("keep", False)))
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
    from admission.commands.run import Plan, run
    from admission.proof.datasets.datafile import Layout
    from admission.proof.datasets.questions import load_questions
    from admission.proof.datasets.records import Reading

    layout = Layout(
        has_header=not options.get("no_header"),
        quotes=options.get("quotes"),
        rows=options.get("rows"),
    )
    reading = Reading(
        route=options.get("route"),
        template=options.get("template"),
        jinja=options.get("jinja"),
        fields=options.get("field", ()),
        id_field=options.get("id_field"),
        layout=layout,
        questions=load_questions(options["questions"]) if "questions" in options else None,
        is_for_a_shim=settings.shim is not None,
    )
    models = options.get("model", ())
    against = options.get("against", ())
    html = options.get("html")
    as_json = options.get("as_json", False)
    if command == "check":
        offline = options.get("offline", False)
        model = options.get("model")
        work = check(
            settings, options["file"], reading, model=model, offline=offline, as_json=as_json
        )
    elif command == "run":
        if "port" not in options:  # the usual port may be a running proxy's
            settings = settings.model_copy(update={"port": 0})
        plan = Plan(options["child"], against, reading, html, options.get("json"), models)
        work = run(settings, plan)
    else:
        work = report(
            settings,
            options["ledgers"],
            against,
            reading,
            models=models,
            html=html,
            as_json=as_json,
        )

    # asyncio's own handler would wait for the next await, and reading a file has none.
    before = signal.signal(signal.SIGINT, _leave_at_once)
    try:
        return system.run(work)
    finally:
        signal.signal(signal.SIGINT, before)


def _leave_at_once(number: int, frame: object) -> None:
    """Exit on Ctrl-C. Unwinding the tasks would print tracebacks, and there is nothing to save."""
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), _SHOW_CURSOR)
    with contextlib.suppress(OSError, RuntimeError):
        sys.stdout.flush()
    os._exit(128 + number)
