"""One API on one server: how a request for it is read, counted and rendered.

The gate calls an endpoint's methods in this order:

    prepare      asks the server whatever must be known before a body can be read
    parse, read  turn the bytes into a Job, which says what the request asks to run
    count        does all of the count that needs no call, and gives a PendingCount

Those last three may run on a worker thread, and cannot wait. The parsed JSON is then dropped, and
`PendingCount.finish` makes the calls.

The request's skeleton goes through `parse` and `read` too, and then to `show`. So a reader also
meets bodies whose texts are short markers. `check_reply` is for the auditor.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Generic, NamedTuple, TypeVar

from admission.core.api import Api
from admission.core.count import Count
from admission.core.doubt import Confirmations, Doubt
from admission.core.errors import Refusal
from admission.core.facts import LASTING, Facts
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject, parse_object
from admission.core.limits import Window
from admission.core.output import OutputAsk
from admission.core.unread import Unread

# A prompt, in whatever form the endpoint counts.
Prompt = TypeVar("Prompt")


@dataclass(frozen=True, eq=False)
class Identity:
    """One server, from when it was found until it is lost or changes. It equals only itself."""

    kind: str
    origin: str
    # What it said of itself when it was found. A server with another signature is another server.
    signature: object
    # What was measured on it.
    facts: Facts = field(default_factory=Facts)
    # Which markers of each skeleton do not reach the prompt. They are many, so they are kept apart.
    skeletons: Facts = field(default_factory=lambda: Facts(most=256))
    # The objects that serve it, and the results of tests that made it run its model. These last,
    # since an idle proxy runs no model. The usage in each reply checks those results instead.
    kept: Facts = field(default_factory=lambda: Facts(seconds=LASTING))
    confirmations: Confirmations = field(default_factory=Confirmations)

    def forget(self) -> None:
        """Have everything measured again when it is next needed."""
        self.facts.forget()
        self.skeletons.forget()


class Cuts(Flag):
    """How an endpoint loses input."""

    NEVER = 0
    # When a field of the request allows it.
    ON_A_SWITCH = auto()
    UNASKED = auto()
    # Output that passes the context length pushes the prompt out.
    BY_SLIDING = auto()


@dataclass(frozen=True, slots=True)
class Measurement:
    """A finished count, and what the server will allow the request."""

    count: Count
    window: Window
    # Set if the server would cut the request by a rule of its own, apart from its window.
    refusal: Refusal | None = None
    # The client's name for the longest prompt, where the job's field and an index would not do.
    name_of_longest: str | None = None
    # For a count that is only a lower bound: why the server went no further, and what would help.
    why_stopped: str | None = None
    # The request's output limit, if this server reads it otherwise than the job says.
    output: OutputAsk | None = None
    # It changes with the model's template, where that can change under one identity.
    template: Hashable = None
    # The reply, where the count could be made only by doing the whole work.
    answer: bytes | None = None
    # The unread texts that counting has shown, where an endpoint needs no skeleton for that.
    unread: Sequence[Unread] = ()
    # The doubt about the count, where that was not known when the job was read.
    doubt: Doubt | None = None


class PendingCount(NamedTuple):
    """A count in the making. It keeps only what the calls that finish it will need."""

    # The bytes of memory that it holds.
    weight: int
    finish: Callable[[], Awaitable[Measurement]]


class Endpoint(ABC, Generic[Prompt]):
    """A route that is counted."""

    # It is false where no text can be left out of a prompt, or where the count finds such text.
    needs_skeletons = True

    def __init__(self, api: Api, identity: Identity, cuts: Cuts) -> None:
        self.api = api
        self.identity = identity
        self.cuts = cuts

    async def prepare(self, caller: Caller) -> None:
        """Ask the server what `read` and `count` must know. It raises if the route is closed."""

    def parse(self, body: bytes, content_type: str) -> JsonObject:
        """Parse a body as the server will. Most servers take it for JSON, whatever its type."""
        return parse_object(body)

    @abstractmethod
    def read(self, body: JsonObject) -> Job[Prompt]:
        """Say what a parsed body asks to run."""

    @abstractmethod
    def count(self, job: Job[Prompt], caller: Caller) -> PendingCount:
        """Begin to count a job that has at least one prompt."""

    async def show(self, job: Job[Prompt], caller: Caller) -> str:
        """Give the prompts as the model would see them, without running it."""
        raise NotImplementedError

    def check_reply(self, count: Count, payload: bytes) -> None:
        """Raise if a reply shows a cut by anything but its usage."""

    def may_cut(self, job: Job[Prompt]) -> bool:
        """Whether the reply to a job must be checked before it is passed on."""
        if Cuts.UNASKED in self.cuts:
            return True
        # The switches are taken away, but a release that is not known here may have another.
        return Cuts.ON_A_SWITCH in self.cuts and bool(job.switches_to_disable)
