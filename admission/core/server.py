"""A running server as a value: a frozen table that says what is done with each path."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from admission.core.api import Api
from admission.core.endpoint import Cuts, Endpoint, Identity
from admission.core.jsonbody import JsonObject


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
    """Index rows by their paths. A later row replaces an earlier one."""
    return {path: row for row in listed for path in row.api.paths}


class Diagnosis(NamedTuple):
    """A line of `doctor`'s. One that is not "ok" is also logged when the server is found."""

    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


class CounterStatus(Protocol):
    """What the rest of the proxy knows of a counter. counting/counter.py describes each method."""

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
    # The path and the body of the cheapest count, if it can count without running the model.
    tiny_count: tuple[str, bytes] | None = None
    diagnoses: tuple[Diagnosis, ...] = ()
    # Further entries for /admission/limits, each with its source.
    limits: Mapping[str, tuple[int | None, str]] = field(default_factory=dict)
    counter: CounterStatus | None = None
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
        """The longest context length that is known, or 0."""
        return max(length or 0 for length in (self.model_len, *self.models.values()))

    def listed_name(self, model: str | None) -> str | None:
        """Give the server's own name for a model, if it lists it. Ollama's names end in a tag."""
        for name in model, f"{model}:latest":
            if name in self.models:
                return name
        return None

    @property
    def first_model(self) -> JsonObject:
        """The `model` field for a request of the proxy's own."""
        if not self.models:
            return {}
        return {"model": next(iter(self.models))}
