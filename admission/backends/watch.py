"""Probe the upstream, and hold what is known of it."""

import asyncio
import contextlib
import time
from dataclasses import replace
from typing import NoReturn

from admission.apis.common import OTHER
from admission.backends.announcing import announce
from admission.backends.hangs import HangWatch
from admission.backends.probe import Absent, Look, Site
from admission.backends.replicas import Changes
from admission.backends.search import ServerSearch, current_signature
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
# A request waits no longer than this for the server's signature, since slow is not changed.
_CONFIRM_SECONDS = 1.0
_BEING_CHECKED = "the server behind has changed, and is being checked"
_CHANGED = "the server behind went away or changed while this request was counted"


class Watch:
    """Looks at the server every second. `state` is what it found last."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._search = ServerSearch(site)
        self._doubt = asyncio.Event()
        self._changes = Changes()
        self.state: State = Unidentified(
            self._search.stand_in, "the proxy is still identifying and testing its upstream"
        )
        self._hang_watch = HangWatch(site.client, lambda: self.state.server)

    @property
    def problem(self) -> str:
        """Why the server is not fit for requests. It is empty if it is."""
        return self._hang_watch.reason or self.state.reason

    def doubt(self) -> None:
        """Look again now, and harder, since a call has failed or some usage has differed."""
        self._doubt.set()

    def forget(self) -> None:
        """Drop all that was measured on the server. Requests in progress go on."""
        for endpoint in self.state.server.endpoints.values():
            endpoint.identity.forget()
        if not isinstance(self.state, Up):
            self._site.first_health.clear()
        self.doubt()

    def apply(self, event: Event) -> None:
        """Move to the state that follows from what a probe found."""
        if isinstance(event, Server) and event.identity:
            self._changes.note(event.identity.signature)
        self.state = after(self.state, event)

    async def confirm(self, identity: Identity, api: Api, *, ask: bool) -> None:
        """Raise unless the server is still the one that a request was counted for.

        A restart can fall between two probes, so with `ask` its signature is read again now.
        """
        if ask and await self._signature_has_changed(identity):
            raise not_ready(self._changes.explain(_CHANGED))
        endpoints = self.state.server.endpoints.values()
        is_current = any(endpoint.identity is identity for endpoint in endpoints)
        if not (is_current and self.state.serves(api)):
            raise not_ready(self._changes.explain(_CHANGED))

    async def _signature_has_changed(self, identity: Identity) -> bool:
        try:
            signature = await current_signature(self._new_look(_CONFIRM_SECONDS), identity)
        except Refusal as refusal:
            if refusal.is_delay:
                return False
            raise
        if signature is not None and identity is self.state.server.identity:
            self._changes.note(signature)
        return signature != identity.signature

    async def run(self) -> None:
        """Keep watching, until this is cancelled."""
        await asyncio.gather(self._keep_looking(), self._hang_watch.run())

    async def _keep_looking(self) -> NoReturn:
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
        """Probe the server once."""
        state = self.state
        # While requests are turned away, a slow answer is worth waiting for.
        look = self._new_look(PROBE_SECONDS if state.serves(OTHER) else SILENCE_SECONDS)
        self._doubt.clear()
        event = await self._search.probe(look, state.server, _identity_to_keep(state))
        while isinstance(event, Absent):
            self.apply(Lost(self._changes.explain(_BEING_CHECKED)))
            self._site.first_health.clear()
            event = await self._search.probe(look, state.server, None)
        if isinstance(event, Slow):
            if look.in_doubt:
                self.doubt()  # the harder look is still owed
            event = replace(event, silent=await self._hangs(state.server, look.patience))
        self.apply(event)

    def _new_look(self, patience: float) -> Look:
        return Look(self._site, self._site.settings.upstream, patience, self._doubt.is_set())

    async def _hangs(self, server: Server, patience: float) -> bool:
        """Whether any part of an identified server has been silent for too long."""
        if server.kind is None:
            return False
        origins = {endpoint.identity.origin for endpoint in server.endpoints.values()}
        silences = [self._is_silent(server, origin, patience) for origin in origins]
        return any(await asyncio.gather(*silences))

    async def _is_silent(self, server: Server, origin: str, patience: float) -> bool:
        """Ask for anything cheap, to tell a slow health route from a server that hangs."""
        client = self._site.client

        def seconds_left() -> float:
            quiet_seconds = time.monotonic() - client.heard.get(origin, 0)
            return min(SILENCE_SECONDS, client.timeout) - quiet_seconds

        path, payload = "/v1/models", None
        if server.tiny_count and origin == server.origin:
            path, payload = server.tiny_count
        with contextlib.suppress(Refusal):
            await client.call(origin, path, payload, timeout=max(seconds_left(), patience))
        return seconds_left() < 0

    def _report(self) -> None:
        if isinstance(self.state, Up):
            announce(self.state.server, self._site.settings)
        else:
            log("warning", "not_ready", reason=self.state.reason)


def _identity_to_keep(state: State) -> Identity | None:
    """Give the identity of a server that is still there. One that was lost is found anew."""
    is_there_in_part = isinstance(state, Down) and (state.silent or bool(state.spared))
    if isinstance(state, Up) or is_there_in_part:
        return state.server.identity
    return None


def _news(state: State) -> tuple[object, ...]:
    """What the log says of a state. An adapter that comes or goes is no news."""
    server = state.server
    return state.reason, server.kind, server.model_len, server.identity
