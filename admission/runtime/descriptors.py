"""Say so when the proxy is short of file descriptors, of which each connection takes one.

With none left, the event loop resets each new connection, and tells nobody.
"""

import asyncio
import errno
import socket
from typing import NoReturn

from admission.runtime import system
from admission.runtime.logs import log

# For the log, the ledger, the probes and the counting calls.
_SPARE = 64
_POLL_SECONDS = 0.25
_SECONDS_BETWEEN_LINES = 10
_ADVICE = "raise the limit (ulimit -n, or LimitNOFILE under systemd), or lower --max-inflight"


def why_none_is_left() -> str:
    return f"the proxy has used all its {system.file_limit()} file descriptors; {_ADVICE}"


def warn_if_too_few(max_inflight: int) -> None:
    """Each request takes one descriptor for its client, and one for the server."""
    limit = system.file_limit()
    needed = 2 * max_inflight + _SPARE
    if limit is not None and limit < needed:
        reason = (
            f"--max-inflight {max_inflight} needs {needed} file descriptors, "
            f"and the limit is {limit}; {_ADVICE}"
        )
        log("warning", "few_descriptors", reason=reason)


async def keep_watching() -> NoReturn:
    """Log a line every so often while none is left."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if _is_none_left():
            log("error", "out_of_descriptors", reason=why_none_is_left())
            await asyncio.sleep(_SECONDS_BETWEEN_LINES)


def have_run_out(error: Exception) -> bool:
    """Whether an error says that this process, or the whole system, has no descriptor left."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def _is_none_left() -> bool:
    try:
        socket.socket().close()
    except OSError as error:
        return have_run_out(error)
    return False
