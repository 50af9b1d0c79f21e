"""What a kind of server is, and what it uses to find its own."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any, NamedTuple, Self

from admission.apis.common import unguarded
from admission.config.settings import Settings
from admission.core.api import Api
from admission.core.endpoint import Identity
from admission.core.errors import Code, Refusal, not_ready
from admission.core.jsonbody import JsonObject
from admission.core.server import Diagnosis, Row, Server, rows
from admission.core.states import Event, Lost, Slow, Unwell
from admission.counting.local import LocalTokenizer
from admission.runtime.client import Answer, Client, FaultOnThisSide

Version = tuple[int, ...]


class FirstHealth(NamedTuple):
    """A server's answer on /health, and what its /v1/models said at that time."""

    answer: Answer
    listing: object


@dataclass
class Site:
    """What the operator has given the proxy to work with."""

    settings: Settings
    client: Client
    tokenizer: LocalTokenizer | None
    # Whether a tiny request may be run on the model to test a count.
    may_run: bool = True
    # By origin. An entry goes when its server is lost. See Look.first_health.
    first_health: dict[str, FirstHealth] = field(default_factory=dict)

    @property
    def engine(self) -> str:
        """Where the model runs, as far as the settings say."""
        return self.settings.vllm or self.settings.upstream


@dataclass(frozen=True)
class Look:
    """One look at a server. Each page is asked for once, however many kinds read it."""

    site: Site
    origin: str
    patience: float
    # A call has failed or some usage has differed since the last look, so look harder.
    in_doubt: bool = False
    _pages: dict[tuple[str, str], Answer] = field(default_factory=dict)

    def at(self, origin: str) -> Self:
        """Turn the same look to another address."""
        return replace(self, origin=origin)

    async def get(self, path: str, advice: str | None = None) -> Answer:
        """Give a page, whatever its status. `advice` is for a server that cannot be reached."""
        page = self.origin, path
        if page not in self._pages:
            try:
                self._pages[page] = await self.site.client.insist(*page, timeout=self.patience)
            except Refusal as refusal:
                if refusal.is_delay:
                    raise
                self.site.first_health.pop(self.origin, None)
                if isinstance(refusal, FaultOnThisSide):
                    raise not_ready(refusal.message) from None
                flag = "--upstream" if self.origin == self.site.settings.upstream else "--vllm"
                advice = advice or f"start the server, or check {flag}"
                raise not_ready(f"{refusal.message}; {advice}") from None
        return self._pages[page]

    async def first_health(self, advice: str | None = None) -> Answer:
        """Give /health as the server first answered it. Use it until the server's kind is known.

        LiteLLM's /health runs every model, and SGLang's generates a token. So a stranger's is asked
        for again only if its list of models has changed.
        """
        status = (await self.get("/v1/models", advice)).status
        listing = status, [card.get("id") for card in await self.model_cards()]
        first = self.site.first_health.get(self.origin)
        if first and first.listing == listing:
            return first.answer
        try:
            answer = await self.get("/health", advice)
        except Refusal as refusal:
            if refusal.code is not Code.UPSTREAM_TIMEOUT:
                raise
            answer = Answer(HTTPStatus.GATEWAY_TIMEOUT, {}, {})
        self.site.first_health[self.origin] = FirstHealth(answer, listing)
        return answer

    async def model_cards(self) -> list[JsonObject]:
        """The entries of /v1/models. There are none if it wants a key that the proxy lacks."""
        cards = (await self.get("/v1/models")).body.get("data")
        if not isinstance(cards, list):
            return []
        return [card for card in cards if isinstance(card, dict)]

    async def model_lengths(self) -> dict[str, int | None]:
        """Give each model's context length, if it is listed. A LoRA adapter has its parent's."""
        cards = {str(card.get("id")): card for card in await self.model_cards()}
        lengths = {}
        for name, card in cards.items():
            parent = cards.get(str(card.get("parent")), {})
            length = parent.get("max_model_len") or card.get("max_model_len")
            lengths[name] = length if isinstance(length, int) and length > 0 else None
        return lengths

    async def owned_by(self, owner: str) -> bool:
        return any(card.get("owned_by") == owner for card in await self.model_cards())

    def least_length(self, *reported: int | None) -> int:
        """Give the least context length that was reported, or else --max-model-len."""
        known = [length for length in reported if length]
        if known:
            return min(known)
        if self.site.settings.max_model_len:
            return self.site.settings.max_model_len
        raise not_ready(f"{self.origin} does not report its model's length; pass --max-model-len")


@dataclass(frozen=True)
class Absent:
    """The server is of another kind, or is no longer the one that was there."""


@dataclass(frozen=True, eq=False)
class Kind:
    """One kind of server, such as vLLM: how to tell it, and how to make its table."""

    # Its name in /admission/limits, and its name in a sentence.
    name: str
    title: str
    # Every API that its table may have, and the routes that it never counts. What runs a prompt
    # here is closed on every other kind.
    apis: tuple[Api, ...]
    closed: tuple[str, ...]
    # What the server says of itself, or None if it is of another kind. It must change with
    # anything that voids a count, and be cheap: a request that could be cut reads it again.
    signature: Callable[[Look], Awaitable[object]]
    # Makes the table, at every probe, or gives None. It keeps what is costly in the identity.
    table: Callable[[Look, Identity], Awaitable[Server | Unwell | None]]

    async def probe(self, look: Look, last: Identity | None) -> Event | Absent:
        """Look for a server of this kind. With `last`, it looks for that very one."""
        try:
            signature = await self.signature(look)
            if signature is None:
                return Absent()
            if last and (last.origin != look.origin or last.signature != signature):
                return Absent()
            identity = last or Identity(self.name, look.origin, signature)
            return await self.table(look, identity) or Absent()
        except Refusal as refusal:
            return as_event(refusal)

    def server(
        self, identity: Identity, models: Mapping[str, int | None], *listed: Row, **rest: Any
    ) -> Server:
        """Make a Server of this kind from its rows. `rest` are the Server's further fields."""
        routes = rows(*listed)
        if self.closed:
            routes |= rows(unguarded(*self.closed))
        return Server(self.name, self.title, identity, identity.origin, models, routes, **rest)


def version_in(value: object) -> Version:
    """Read the three numbers at the start of a version. It is empty if there are none."""
    numbers = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(value))
    if numbers is None:
        return ()
    return tuple(map(int, numbers.groups()))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def untested(title: str, newest: str) -> Diagnosis:
    """Make `doctor`'s note on a release that is newer than any that was tested."""
    return Diagnosis(
        "note", "version", f"this {title} is newer than {newest}, the newest that was tested"
    )


def unhealthy(origin: str, health: Answer) -> Refusal:
    return not_ready(f"{origin}/health {health.summary}; wait for the server, or see its log")


def as_event(refusal: Refusal) -> Lost | Slow:
    """Say what a failed probe means."""
    return Slow(refusal.message) if refusal.is_delay else Lost(refusal.message)


def stand_in(origin: str | None, routes: dict[str, Row]) -> Server:
    """Make what stands for a server that has not been identified."""
    return Server(None, "the server", None, origin, {}, routes, judges_host=True)
