"""A running server as a value: a frozen table that says what is done with each path."""

from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from admission.core.count import Count
from admission.core.errors import Refusal
from admission.core.facts import LASTING, Facts
from admission.core.job import Caller, Job
from admission.core.jsonbody import JsonObject
from admission.core.limits import Limits, Window

Prompt = TypeVar("Prompt")


@dataclass(frozen=True, eq=False)
class Api:
    """One wire format: its paths, where its text and its bill are, and the shape of its errors."""

    # Its usual path. It is one of a fixed few, so that it can label a metric.
    name: str
    # Makes an error's body, from the refusal, its HTTP status and the count.
    envelope: Callable[[Refusal, int, Count], JsonObject]
    # Each matches the end of a path, or with a final *, its start. Without any, the name does.
    patterns: tuple[str, ...] = ()
    # The fields of a body that the model reads.
    content: tuple[str, ...] = ()
    # An answer has one of these keys, or a bill.
    answer: tuple[str, ...] = ("choices",)
    # The key in a reply under which the prompt's tokens are billed.
    usage_key: str = "usage"
    # Adds the counts to a reply that was held back to be checked.
    annotate: Callable[[bytes, Count], bytes] | None = None
    # Makes a stream's last event of an error's body. None if the API has no streams.
    error_event: Callable[[JsonObject], bytes] | None = None
    # Changes a parsed reply or event to say that the answer stopped at its output limit.
    mark_stop: Callable[[JsonObject], None] | None = None
    invalid_status: int = 400
    # Further headers that must repeat the request's id.
    id_headers: tuple[str, ...] = ()
    # Its clients work out how much history to drop from the size in a refusal.
    needs_true_size: bool = False
    runs_prompts: bool = True
    # The methods with which it changes the server, as by loading a model or emptying a cache.
    manages_by: tuple[str, ...] = ()
    # Its bodies are files of any size, which are passed on as they arrive.
    uploads: bool = False
    # A sentence on what the proxy needs in order to count it, for where it is closed.
    needs: str = ""
    # The smallest request that runs, for `doctor`.
    sample: JsonObject | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return self.patterns or (self.name,)


@dataclass(frozen=True, eq=False)
class Identity:
    """One server, from when it was found until it is lost or changes. It equals only itself."""

    kind: str
    origin: str
    # What it said of itself when it was found. Other signs are another server's.
    signature: object
    # What was measured on it.
    facts: Facts = field(default_factory=Facts)
    # Which texts of each skeleton reach the prompt. They are many, so they are kept apart.
    shapes: Facts = field(default_factory=lambda: Facts(most=256))
    # The objects that serve it, and the results of tests that made it run its model. These last,
    # since an idle proxy runs no model. The usage in each reply checks those results instead.
    kept: Facts = field(default_factory=lambda: Facts(seconds=LASTING))

    def forget(self) -> None:
        """Have everything measured again when it is next needed."""
        self.facts.forget()
        self.shapes.forget()


class Cuts(Flag):
    """How an endpoint loses input."""

    NEVER = 0
    # When a field of the request allows it.
    ON_A_SWITCH = auto()
    UNASKED = auto()
    # Output that passes the model's length pushes the prompt out.
    BY_SLIDING = auto()


@dataclass(frozen=True, slots=True)
class Measurement:
    """A finished count, and what the server will allow the request."""

    count: Count
    window: Window
    # Raises if the server would cut the request by a rule of its own, apart from its window.
    check: Callable[[Limits], Awaitable[None]] | None = None
    # Names the prompt at an index, where the job's field and that index would not.
    label: Callable[[int], str] | None = None
    # It changes with the model's template, where that can change under one identity.
    template: Hashable = None
    # The reply, where the count could be made only by doing the whole work.
    answer: bytes | None = None


class PendingCount(NamedTuple):
    """A count in the making. It keeps only what the calls that finish it will need."""

    # The bytes that it holds.
    weight: int
    finish: Callable[[], Awaitable[Measurement]]


@dataclass(frozen=True, eq=False)
class Endpoint(Generic[Prompt]):
    """One API on one server. Its functions may run on a worker thread, and raise a Lesson."""

    api: Api
    identity: Identity
    # Takes the body and its Content-Type.
    parse: Callable[[bytes, str], JsonObject]
    read: Callable[[JsonObject], Job[Prompt]]
    count: Callable[[Job[Prompt], Caller], PendingCount]
    # Gives the prompts as the model would see them, and runs nothing. None where no text can be
    # left out, or where the server offers no way to tell.
    show: Callable[[Job[Prompt], Caller], Awaitable[str]] | None
    cuts: Cuts
    # Raises if a reply shows a cut by anything but a short bill.
    vet: Callable[[Count, bytes], None] | None = None

    def may_cut(self, job: Job[Prompt]) -> bool:
        """Whether the reply must be checked before it is passed on."""
        if Cuts.UNASKED in self.cuts:
            return True
        # The switches are taken away, but a release that is not known here may have another.
        return Cuts.ON_A_SWITCH in self.cuts and bool(job.switches_off)


@dataclass(frozen=True)
class Pass:
    """A route that is forwarded with no count."""

    api: Api


@dataclass(frozen=True)
class Closed:
    """A route that is refused, unless --pass opens it."""

    api: Api
    # Set where the server lacks the route and must never be sent it. It is the message.
    absent: str = ""


Row = Endpoint[Any] | Pass | Closed


def rows(*listed: Row) -> dict[str, Row]:
    """By path. A later row replaces an earlier one."""
    return {path: row for row in listed for path in row.api.paths}


class Diagnosis(NamedTuple):
    """A line of `doctor`'s. One that is not "ok" is also logged when the server is found."""

    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


class Counter(Protocol):
    """What the rest of the proxy knows of a counter that can use a tokenizer in this process."""

    @property
    def disagreement(self) -> str | None: ...
    def give_up_local(self, why: str) -> None: ...
    def describe(self) -> JsonObject: ...
    def diagnosis(self) -> Diagnosis: ...


@dataclass(frozen=True)
class Server:
    """One running server, as it was last probed. What its table does not state is closed."""

    # Its name in /admission/limits, which is None while it is not identified.
    kind: str | None
    # The name, in a sentence, of the server that runs the model.
    title: str
    # Both are of the server that runs the model, and None while that is not known.
    identity: Identity | None
    origin: str | None
    # Each model's length. None where the server does not say, or where it depends on the request.
    models: Mapping[str, int | None]
    routes: Mapping[str, Row] = field(compare=False)
    # The length for a model that is not listed.
    model_len: int | None = None
    # It judges the `Host` header, which must then reach it as the client sent it.
    judges_host: bool = False
    # The cheapest call that shows it to be at work: a path, and a body if it is a POST.
    ping: tuple[str, bytes | None] = ("/v1/models", None)
    diagnoses: tuple[Diagnosis, ...] = ()
    # Further entries for /admission/limits, each with its source.
    limits: Mapping[str, tuple[int | None, str]] = field(default_factory=dict)
    counter: Counter | None = None
    # Gives a model's length without loading it, where `models` does not have that.
    length_of: Callable[[str], Awaitable[int | None]] | None = field(default=None, compare=False)
    # Whether it can be asked what its template prints.
    shows_prompts: bool = True

    @property
    def endpoints(self) -> dict[str, Endpoint[Any]]:
        return {path: row for path, row in self.routes.items() if isinstance(row, Endpoint)}

    @property
    def slides(self) -> bool:
        """Whether an answer that is too long pushes the prompt out of the context."""
        return any(Cuts.BY_SLIDING in endpoint.cuts for endpoint in self.endpoints.values())

    @property
    def longest_model_len(self) -> int:
        return max(filter(None, (self.model_len, *self.models.values())), default=0)

    @property
    def first_model(self) -> JsonObject:
        """The `model` field for a request of the proxy's own."""
        return {"model": next(iter(self.models))} if self.models else {}
