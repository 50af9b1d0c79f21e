"""What is known of the upstream, as one named state, and what each probe makes of that."""

from collections.abc import Collection
from dataclasses import dataclass

from admission.core.api import Api
from admission.core.server import Server


@dataclass(frozen=True)
class Unidentified:
    # A stand-in that knows where requests would go, and counts nothing.
    server: Server
    reason: str

    def serves(self, api: Api) -> bool:
        return False


@dataclass(frozen=True)
class Up:
    server: Server
    reason = ""

    def serves(self, api: Api) -> bool:
        return True


@dataclass(frozen=True)
class Down:
    server: Server
    reason: str
    # The APIs that go on, since the part of the server that they need is well.
    spared: Collection[Api] = ()
    # It only hangs. Requests go on, since slow is not dead and any answer ends the state.
    silent: bool = False

    def serves(self, api: Api) -> bool:
        return self.silent or api in self.spared


State = Unidentified | Up | Down


@dataclass(frozen=True)
class Unwell:
    """A server was recognised, and some or all of it cannot be used."""

    server: Server
    reason: str
    spared: Collection[Api] = ()


@dataclass(frozen=True)
class Lost:
    """The server refused a connection, reported itself unhealthy, or has changed."""

    reason: str


@dataclass(frozen=True)
class Slow:
    """A probe timed out, or was told to come again later."""

    reason: str
    # Nothing else has come from the server for a while either.
    silent: bool = False


Event = Server | Unwell | Lost | Slow


def after(state: State, event: Event) -> State:
    """Give the state that follows a probe. The first case that matches applies."""
    match state, event:
        case _, Server() as server:
            return Up(server)
        case _, Unwell(server, reason) if server.kind is None:
            return Unidentified(server, reason)
        case _, Unwell(server, reason, spared):
            return Down(server, reason, spared)
        case Unidentified(server), Lost(reason) | Slow(reason):
            return Unidentified(server, reason)
        case _, Lost(reason):
            return Down(state.server, reason)
        case Up(server) | Down(server, silent=True), Slow(reason, silent):
            return Down(server, reason, silent=True) if silent else Up(server)
        case Down(server, _, spared), Slow(reason):
            return Down(server, reason, spared)
    raise AssertionError(f"no transition for {type(event).__name__}")
