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
from admission.runtime.client import Answer, Client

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
    # A call has failed or a bill has differed since the last look, so look harder.
    in_doubt: bool = False
    _pages: dict[tuple[str, str], Answer] = field(default_factory=dict)

    def at(self, origin: str) -> Self:
        return replace(self, origin=origin)

    async def get(self, path: str, advice: str | None = None) -> Answer:
        page = self.origin, path
        if page not in self._pages:
            try:
                self._pages[page] = await self.site.client.insist(*page, timeout=self.patience)
            except Refusal as refusal:
                if refusal.is_delay:
                    raise
                self.site.first_health.pop(self.origin, None)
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
        listed = (await self.get("/v1/models")).body.get("data")
        return [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []

    async def model_lengths(self) -> dict[str, int | None]:
        """Each model's length, if /v1/models gives one. A LoRA adapter has its parent's."""
        cards = {str(card.get("id")): card for card in await self.model_cards()}
        own = {name: card.get("max_model_len") for name, card in cards.items()}
        lengths = {name: own.get(str(cards[name].get("parent"))) or own[name] for name in cards}
        return {name: n if isinstance(n, int) and n > 0 else None for name, n in lengths.items()}

    async def owned_by(self, owner: str) -> bool:
        return any(card.get("owned_by") == owner for card in await self.model_cards())

    def least_length(self, *reported: int | None) -> int:
        if length := min(filter(None, reported), default=self.site.settings.max_model_len):
            return length
        raise not_ready(f"{self.origin} does not report its model's length; pass --max-model-len")


@dataclass(frozen=True)
class Absent:
    """The server is of another kind, or is no longer the one that was there."""


@dataclass(frozen=True, eq=False)
class Kind:
    # Its name in /admission/limits, and its name in a sentence.
    name: str
    title: str
    # Every API that its table may have, and the routes that it never counts. What runs a prompt
    # here is closed on every other kind.
    apis: tuple[Api, ...]
    closed: tuple[str, ...]
    # What the server says of itself, or None if it is of another kind. They must change with
    # anything that voids a count, and be cheap: a request that could be cut reads them again.
    signature: Callable[[Look], Awaitable[object]]
    # Makes the table, at every probe, or gives None. It keeps what is costly in the identity.
    table: Callable[[Look, Identity], Awaitable[Server | Unwell | None]]

    async def probe(self, look: Look, last: Identity | None) -> Event | Absent:
        """With `last`, it looks for that very server and no other."""
        try:
            signature = await self.signature(look)
            if signature is None or (
                last and (last.origin, last.signature) != (look.origin, signature)
            ):
                return Absent()
            identity = last or Identity(self.name, look.origin, signature)
            return await self.table(look, identity) or Absent()
        except Refusal as refusal:
            return as_event(refusal)

    def server(
        self, identity: Identity, models: Mapping[str, int | None], *listed: Row, **rest: Any
    ) -> Server:
        routes = rows(*listed, *([unguarded(*self.closed)] if self.closed else ()))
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
    return Diagnosis(
        "note", "version", f"this {title} is newer than {newest}, the newest that was tested"
    )


def unhealthy(origin: str, status: int) -> Refusal:
    return not_ready(f"{origin}/health answered {status}; wait for the server, or see its log")


def as_event(refusal: Refusal) -> Lost | Slow:
    return Slow(refusal.message) if refusal.is_delay else Lost(refusal.message)


def stand_in(origin: str | None, routes: dict[str, Row]) -> Server:
    """What stands for a server that has not been identified."""
    return Server(None, "the server", None, origin, {}, routes, judges_host=True)
