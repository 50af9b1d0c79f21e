"""Notice that a server has stopped counting, though its health route still answers.

Once a count has gone unanswered for a few seconds, the proxy asks for a tiny one of its own, and
goes on asking until any count is answered. So a server that is only busy stays ready, an idle one
is asked nothing, and the end of a hang is seen even after every client has been turned away.
"""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from admission.core.errors import Code, Refusal
from admission.core.server import Server
from admission.runtime.client import Client
from admission.runtime.logs import log

# Together they stay under the 30 s in which /readyz is to fail.
OVERDUE_SECONDS = 5.0
TINY_COUNT_SECONDS = 20.0
_POLL_SECONDS = 0.5


class HangWatch:
    """Watches the route on which one server counts."""

    def __init__(self, client: Client, current_server: Callable[[], Server]) -> None:
        self._client = client
        self._current_server = current_server
        # It is empty unless counts hang.
        self.reason = ""

    async def run(self) -> NoReturn:
        """Keep watching, and log each change."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            reason = await self._find_hang()
            if reason and not self.reason:
                log("warning", "not_ready", reason=reason)
            elif self.reason and not reason:
                log("info", "counting_again")
            self.reason = reason

    async def _find_hang(self) -> str:
        server = self._current_server()
        if not (server.origin and server.tiny_count):
            return ""
        path, payload = server.tiny_count
        url = server.origin + path
        since = self._client.unanswered_since.get(url)
        if since is None or time.monotonic() - since < OVERDUE_SECONDS:
            return ""
        has_timed_out = False
        try:
            await self._client.call(server.origin, path, payload, timeout=TINY_COUNT_SECONDS)
        except Refusal as refusal:
            has_timed_out = refusal.code is Code.UPSTREAM_TIMEOUT
        another_was_answered = self._client.unanswered_since.get(url) != since
        if another_was_answered or not has_timed_out:
            return ""  # a connection that fails is for the probe to report
        return f"{url} hangs, so no prompt can be counted; restart {server.title}"
