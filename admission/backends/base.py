"""What every kind of server must tell the gate, and what a kind uses to find its server."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

from admission.client import Answer, Client
from admission.config.settings import Settings
from admission.counting.counter import PromptCounter
from admission.counting.local import LocalTokenizer
from admission.counting.prompts import Caller
from admission.dialects import envelopes
from admission.errors import Code, Refusal, not_ready
from admission.jsonbody import JsonObject
from admission.model import Api, Job
from admission.policy.limits import Count, Limits, Window

PROBE_SECONDS = 5
# Stands for every path that no table has.
OTHER = Api(name="other", envelope=envelopes.openai)


@dataclass
class Site:
    """What the operator has given the proxy to work with."""

    settings: Settings
    client: Client
    tokenizer: LocalTokenizer | None
    # Whether a tiny request may be run on the model to test a count.
    may_run: bool = True

    @property
    def engine(self) -> str:
        """Where the model runs, as far as the settings say."""
        return self.settings.vllm or self.settings.upstream


class Probe:
    """One look at the servers behind. Each page is asked for once, however many kinds read it."""

    def __init__(
        self, site: Site, *, patience: float | None = None, in_doubt: bool = False
    ) -> None:
        self.site = site
        self.patience = patience or PROBE_SECONDS
        # A call has failed or a bill has differed since the last look, so look harder.
        self.in_doubt = in_doubt
        # The origin of the latest call, which is the one to blame for a timeout.
        self.asking = site.settings.upstream
        self._pages: dict[tuple[str, str], Answer] = {}

    async def get(self, origin: str, path: str, mend: str | None = None) -> Answer:
        self.asking = origin
        if (origin, path) not in self._pages:
            try:
                answer = await self.site.client.call(origin, path, timeout=self.patience)
            except Refusal as refusal:
                if refusal.code is Code.UPSTREAM_TIMEOUT:
                    raise
                flag = "--upstream" if origin == self.site.settings.upstream else "--vllm"
                mend = mend or f"start the server, or check {flag}"
                raise not_ready(f"{refusal.message}; {mend}") from None
            self._pages[origin, path] = answer
        return self._pages[origin, path]

    async def model_cards(self, origin: str) -> list[JsonObject]:
        """The entries of /v1/models. There are none if it wants a key that the proxy lacks."""
        listed = (await self.get(origin, "/v1/models")).body.get("data")
        return (
            [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
        )

    async def model_names(self, origin: str) -> list[str]:
        return [str(card.get("id")) for card in await self.model_cards(origin)]

    async def owned_by(self, origin: str, owner: str) -> bool:
        return any(card.get("owned_by") == owner for card in await self.model_cards(origin))


class Finding(NamedTuple):
    """A line of `doctor`'s. One that is not "ok" is also logged when the server is found."""

    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


class Tally(ABC):
    """A Job's count in the making. It keeps only what the calls that finish it will need."""

    # The bytes that it holds.
    weight = 0

    @abstractmethod
    async def finish(self) -> tuple[Count, Window]: ...

    async def check_uncut(self, count: Count, limits: Limits) -> None:  # noqa: B027 (few need it)
        """Raise if the server would cut the job by a rule of its own, apart from its Window."""


class Lesson(Exception):
    """Raised by `Backend.tally` when the server must first be asked how it treats such a job.

    The gate awaits `learn` and starts the job again. It happens once for each thing to be learnt.
    """

    def __init__(self, learn: Callable[[Caller], Awaitable[None]]) -> None:
        self.learn = learn


class Closed(Exception):
    """Raised by a Backend that has learnt that it cannot count a route. It holds the reason."""


class Ailing(Exception):
    """The server was recognised, and cannot be guarded as it is."""

    def __init__(self, backend: "Backend", reason: str, spared: tuple[Api, ...] = ()) -> None:
        self.backend = backend
        self.reason = reason
        # The APIs that can still be served.
        self.spared = spared


@dataclass(frozen=True, eq=False, kw_only=True)
class Backend:
    """One running server, as it was last probed. It is replaced, never changed.

    This class itself stands for a server that has not been identified, and counts nothing.
    """

    # Its name in /admission/limits, and its name in a sentence.
    kind: ClassVar[str | None] = None
    title: ClassVar[str] = "the server"
    # The APIs that it counts, and those that run no prompt. The first match wins.
    apis: ClassVar[tuple[Api, ...]] = ()
    # The ends of the paths that run a prompt which cannot be counted.
    closed: ClassVar[tuple[str, ...]] = ()
    # Whether a POST to a path that is in no table is forwarded.
    forwards_others: ClassVar[bool] = True
    # Whether it may cut a prompt without being asked to.
    cuts_unasked: ClassVar[bool] = False
    # Whether it judges the `Host` header, which must then reach it as the client sent it.
    judges_host: ClassVar[bool] = False
    # Whether finding it ran a request and checked the bill, so that `doctor` need not.
    ran_a_test: ClassVar[bool] = False
    # What may come before each of its paths.
    prefixes: ClassVar[tuple[str, ...]] = ("",)

    site: Site
    # Where the model runs. None while that is not known.
    origin: str | None
    # Each model's length. None where the server does not say, or where it depends on the request.
    models: Mapping[str, int | None] = field(default_factory=dict)
    # The length for a model that is not listed.
    model_len: int | None = None
    findings: tuple[Finding, ...] = ()
    counter: PromptCounter | None = None

    @classmethod
    async def find(cls, probe: Probe, origin: str) -> Self | None:
        """The server at `origin`, tested and ready to count, or None if it is of another kind."""
        return None

    async def recheck(self, probe: Probe) -> Self | None:
        """The same server now, or None if it has changed. Raises if it is unwell."""
        return None

    async def nudge(self) -> None:
        """Ask for anything cheap, to tell a slow health route from a server that hangs."""
        await self.site.client.call(self.site.engine, "/v1/models", timeout=PROBE_SECONDS)

    def succeeding(self, last: "Backend") -> Self:
        """This server, with whatever still holds of what was learnt about the last."""
        return self

    def match(self, raw_path: str, path: str) -> Api:
        """The API that a POST is for. `path` is decoded and normalised."""
        return next((api for api in self.apis if path.endswith(api.paths)), OTHER)

    @cached_property
    def plainly_spelled(self) -> Mapping[str, Api]:
        return {path: self.match(path, path) for api in self.apis for path in api.paths}

    def destination(self, api: Api, method: str, raw_path: str, has_body: bool) -> str | Refusal:
        """The origin that a request goes to, or why it can go nowhere."""
        if api is OTHER:
            return self.site.settings.upstream
        return self.origin or not_ready("the model's server has not been found yet")

    def parse(self, api: Api, raw: bytes, content_type: str) -> JsonObject:
        return api.parse(raw)

    def read(self, api: Api, body: JsonObject) -> Job[Any]:
        """Read a body as this server will. It may run on a worker thread, and raise a Lesson."""
        assert api.read
        return api.read(body)

    def tally(self, api: Api, job: Job[Any], caller: Caller, size: int) -> Tally:
        """Do all of the count that needs no call, on the same terms as `read`."""
        raise NotImplementedError

    def holds_reply(self, api: Api, job: Job[Any]) -> bool:
        """Whether the job could be cut, so that its reply is checked before the client gets it."""
        return self.cuts_unasked or job.truncation is not None

    def check_reply(self, api: Api, count: Count, payload: bytes) -> None:
        """Raise if a reply that was held back shows a cut by anything but its bill."""

    def mistrusts(self, api: Api, count: Count, billed: int) -> bool:
        """Whether a held reply with this bill may have been made from part of the prompt."""
        return count.exact and billed < count.total

    @cached_property
    def longest_model_len(self) -> int:
        return max(filter(None, (self.model_len, *self.models.values())), default=0)

    @property
    def first_model(self) -> JsonObject:
        """The `model` field for a request of the proxy's own."""
        return {"model": next(iter(self.models))} if self.models else {}

    @property
    def engine_title(self) -> str:
        """The name of the server that runs the model."""
        return self.title

    def counting(self) -> JsonObject | None:
        """How it is counted, for /admission/limits."""
        if self.counter:
            return self.counter.describe()
        return {"tokenize": True, "local": None} if self.kind else None

    def own_limits(self) -> Mapping[str, tuple[int | None, str]]:
        """Further entries for /admission/limits, each with its source."""
        return {}

    def examine(self) -> Iterator[Finding]:
        """What `doctor` says of this kind of server in particular."""
        yield from self.findings

    def with_models(self, models: Mapping[str, int | None]) -> Self:
        return self if models == self.models else replace(self, models=models)


def required_length(site: Site, origin: str, reported: int | None) -> int:
    if length := reported or site.settings.max_model_len:
        return length
    raise not_ready(f"{origin} does not report its model's length; pass --max-model-len")
