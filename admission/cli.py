"""The entry point. It imports little, so that signals are safe while the rest is loading."""

import signal
import sys
from collections.abc import Sequence

from admission.runtime import system


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] == "serve" or argv[0].startswith("-"):
        system.hold_reloads()
    try:
        from admission.commands.dispatch import dispatch

        return dispatch(argv)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
