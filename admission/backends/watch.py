"""Probe the upstream, and hold what is known of it."""

import asyncio
import contextlib
import time
from dataclasses import replace
from typing import NoReturn

from admission.apis.common import OTHER
from admission.backends.kinds import ServerSearch, current_signature
from admission.backends.probe import Absent, Look, Site
from admission.core.api import Api
from admission.core.endpoint import Identity
from admission.core.errors import Refusal, not_ready
from admission.core.server import Server
from admission.core.states import Down, Event, Lost, Slow, State, Unidentified, Up, after
from admission.runtime.logs import log, log_crash

PROBE_SECONDS = 5
# A server that has sent nothing at all for this long is taken to hang.
SILENCE_SECONDS = 30.0
_POLL_SECONDS = 1.0
# However many requests fail, the servers are asked no more often than this.
_LEAST_POLL_SECONDS = 0.1
# A request waits no longer than this for the server's signs, since slow is not changed.
_CONFIRM_SECONDS = 1.0
_CHANGED = "the server behind went away or changed while this request was counted"


class Watch:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._search = ServerSearch(site)
        self._doubt = asyncio.Event()
        self.state: State = Unidentified(
            self._search.stand_in, "the proxy is still identifying and testing its upstream"
        )

    def doubt(self) -> None:
        """A call failed or a bill differed, so look again now, and harder."""
        self._doubt.set()

    def forget(self) -> None:
        """Drop all that was measured on the server. Requests in progress go on."""
        for endpoint in self.state.server.endpoints.values():
            endpoint.identity.forget()
        if not isinstance(self.state, Up):
            self._site.first_health.clear()
        self.doubt()

    def apply(self, event: Event) -> None:
        self.state = after(self.state, event)

    async def confirm(self, identity: Identity, api: Api, *, ask: bool) -> None:
        """Raise unless the server is still that one. A restart can fall between two probes."""
        try:
            if ask and identity.signature != await current_signature(
                self._look(_CONFIRM_SECONDS), identity
            ):
                raise not_ready(_CHANGED)
        except Refusal as refusal:
            if not refusal.is_delay:
                raise
        rows = self.state.server.endpoints.values()
        if not (self.state.serves(api) and any(row.identity is identity for row in rows)):
            raise not_ready(_CHANGED)

    async def run(self) -> NoReturn:
        reported = self.state
        while True:
            try:
                await self.look()
            except Exception as error:
                log_crash("monitor_failed", error)
                self.apply(Lost("the proxy could not make sense of its upstream; see its log"))
            if _news(self.state) != _news(reported):
                reported = self.state
                self._report()
            await asyncio.sleep(_LEAST_POLL_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS - _LEAST_POLL_SECONDS):
                    await self._doubt.wait()

    async def look(self) -> None:
        state = self.state
        # While requests are turned away, a slow answer is worth waiting for.
        look = self._look(PROBE_SECONDS if state.serves(OTHER) else SILENCE_SECONDS)
        self._doubt.clear()
        is_known = isinstance(state, Up) or (
            isinstance(state, Down) and (state.silent or state.spared)
        )
        same = state.server.identity if is_known else None
        while isinstance(found := await self._search.probe(look, state.server, same), Absent):
            self.apply(Lost("the server behind has changed, and is being checked"))
            self._site.first_health.clear()
            same = None
        if isinstance(found, Slow):
            if look.in_doubt:
                self.doubt()  # the harder look is still owed
            found = replace(found, silent=await self._is_silent(state.server, look.patience))
        self.apply(found)

    def _look(self, patience: float) -> Look:
        return Look(self._site, self._site.settings.upstream, patience, self._doubt.is_set())

    async def _is_silent(self, server: Server, patience: float) -> bool:
        """Ask for anything cheap, to tell a slow health route from a server that hangs."""
        client = self._site.client

        async def is_silent(origin: str) -> bool:
            def seconds_left() -> float:
                quiet = time.monotonic() - client.heard.get(origin, 0)
                return min(SILENCE_SECONDS, client.timeout) - quiet

            path, payload = server.ping if origin == server.origin else ("/v1/models", None)
            with contextlib.suppress(Refusal):
                await client.call(origin, path, payload, timeout=max(seconds_left(), patience))
            return seconds_left() < 0

        origins = {row.identity.origin for row in server.endpoints.values() if server.kind}
        return any(await asyncio.gather(*map(is_silent, origins)))

    def _report(self) -> None:
        server = self.state.server
        if not isinstance(self.state, Up):
            log("warning", "not_ready", reason=self.state.reason)
            return
        warnings = [finding.text for finding in server.diagnoses if finding.level != "ok"] or None
        found = {"server": server.kind, "vllm": server.origin, "max_model_len": server.model_len}
        log("warning" if warnings else "info", "ready", **found, warnings=warnings)
        if server.counter and server.counter.disagreement:
            log("warning", "local_tokenizer_off", reason=server.counter.disagreement)


def _news(state: State) -> tuple[object, ...]:
    """What the log says of a state. An adapter that comes or goes is no news."""
    server = state.server
    return state.reason, server.kind, server.model_len, server.identity
