"""Probe the upstream, and hold what is known of it as one named state."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import NoReturn

from admission.backends.base import OTHER, Ailing, Backend, Probe, Site
from admission.backends.kinds import identify, stand_in
from admission.errors import Code, Refusal
from admission.logs import log, log_crash
from admission.model import Api

_POLL_SECONDS = 1.0
# However many requests fail, the servers are asked no more often than this.
_LEAST_POLL_SECONDS = 0.1
# A server that has sent nothing at all for this long is taken to hang.
SILENCE_SECONDS = 30.0


@dataclass(frozen=True)
class Unidentified:
    # A stand-in that knows where requests would go, and counts nothing.
    backend: Backend
    reason: str

    def serves(self, api: Api) -> bool:
        return False


@dataclass(frozen=True)
class Up:
    backend: Backend
    reason = ""

    def serves(self, api: Api) -> bool:
        return True


@dataclass(frozen=True)
class Down:
    backend: Backend
    reason: str
    # The APIs that go on, since the part of the server that they need is well.
    spared: tuple[Api, ...] = ()
    # It only hangs. Requests go on, since slow is not dead and any answer ends the state.
    silent: bool = False

    def serves(self, api: Api) -> bool:
        return self.silent or api in self.spared


State = Unidentified | Up | Down


@dataclass(frozen=True)
class Healthy:
    backend: Backend


@dataclass(frozen=True)
class Unwell:
    """A server was recognised, and some or all of it cannot be used."""

    backend: Backend
    reason: str
    spared: tuple[Api, ...] = ()


@dataclass(frozen=True)
class Lost:
    """The server refused a connection, reported itself unhealthy, or has changed."""

    reason: str


@dataclass(frozen=True)
class Slow:
    """A probe timed out."""

    reason: str
    # Nothing else has come from the server for a while either.
    silent: bool


Event = Healthy | Unwell | Lost | Slow


def after(state: State, event: Event) -> State:
    match state, event:
        case _, Healthy(backend):
            return Up(backend)
        case _, Unwell(backend, reason) if backend.kind is None:
            return Unidentified(backend, reason)
        case _, Unwell(backend, reason, spared):
            return Down(backend, reason, spared)
        case Unidentified(backend), Lost(reason) | Slow(reason):
            return Unidentified(backend, reason)
        case _, Lost(reason):
            return Down(state.backend, reason)
        case Up(backend) | Down(backend, silent=True), Slow(reason, silent):
            return Down(backend, reason, silent=True) if silent else Up(backend)
        case Down(backend, _, spared), Slow(reason):
            return Down(backend, reason, spared)
    raise AssertionError(f"no transition for {type(event).__name__}")


class Watch:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._doubt = asyncio.Event()
        # How often the server has been lost. A count that spans a loss may be another server's.
        self.losses = 0
        # A server that reports no length is given this one, so a new value must be taken up.
        self._found_with_len = site.settings.max_model_len
        self.state: State = Unidentified(
            stand_in(site), "the proxy is still identifying and testing its upstream"
        )

    def doubt(self) -> None:
        """A call failed or a bill differed, so look again now, and harder."""
        self._doubt.set()

    def assume(self, backend: Backend) -> None:
        """Take this for the server, without a look."""
        self._apply(Healthy(backend))

    def halt(self, reason: str) -> None:
        """Stop serving until the server has been identified and tested again."""
        self._apply(Lost(reason))

    async def run(self) -> NoReturn:
        reported = self.state
        while True:
            try:
                await self.look()
            except Exception as error:
                log_crash("monitor_failed", error)
                self.halt("the proxy could not make sense of its upstream; see its log")
            if _news(self.state) != _news(reported):
                reported = self.state
                self._report()
            await asyncio.sleep(_LEAST_POLL_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS - _LEAST_POLL_SECONDS):
                    await self._doubt.wait()

    async def look(self) -> None:
        # While requests are turned away, a slow answer is worth waiting for.
        patience = None if self.state.serves(OTHER) else SILENCE_SECONDS
        probe = Probe(self._site, patience=patience, in_doubt=self._doubt.is_set())
        self._doubt.clear()
        try:
            self._apply(Healthy(await self._find(probe)))
        except Ailing as ailing:
            self._apply(Unwell(ailing.backend, ailing.reason, ailing.spared))
        except Refusal as refusal:
            if refusal.code is Code.UPSTREAM_TIMEOUT:
                if probe.in_doubt:
                    self.doubt()  # the harder look is still owed
                self._apply(Slow(refusal.message, await self._is_silent(probe)))
            else:
                self._apply(Lost(refusal.message))

    async def _find(self, probe: Probe) -> Backend:
        state, given_len = self.state, self._site.settings.max_model_len
        if isinstance(state, Up) or (isinstance(state, Down) and (state.silent or state.spared)):
            same = await state.backend.recheck(probe)
            if not same:
                self.halt("the server behind has changed, and is being checked")
            elif given_len == self._found_with_len:
                return same
        found = await identify(probe, state.backend)
        self._found_with_len = given_len
        return found

    async def _is_silent(self, probe: Probe) -> bool:
        client, origin = self._site.client, probe.asking

        def seconds_left() -> float:
            quiet = time.monotonic() - client.heard.get(origin, 0)
            return min(SILENCE_SECONDS, client.timeout) - quiet

        if self.state.backend.kind:
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(max(seconds_left(), probe.patience)):
                    await self.state.backend.nudge()
        return seconds_left() < 0

    def _apply(self, event: Event) -> None:
        # The same state stays the same object, so that a change is quick to see.
        if (state := after(self.state, event)) != self.state:
            self.state = state
            self.losses += isinstance(event, Lost)

    def _report(self) -> None:
        backend = self.state.backend
        if not isinstance(self.state, Up):
            log("warning", "not_ready", reason=self.state.reason)
            return
        warnings = [finding.text for finding in backend.findings] or None
        found = {"server": backend.kind, "vllm": backend.origin, "max_model_len": backend.model_len}
        log("warning" if warnings else "info", "ready", **found, warnings=warnings)
        if backend.counter and backend.counter.disagreement:
            log("warning", "local_tokenizer_off", reason=backend.counter.disagreement)


def _news(state: State) -> tuple[object, ...]:
    """What the log says of a state. An adapter that comes or goes is no news."""
    backend = state.backend
    return state.reason, backend.kind, backend.model_len, backend.counter
