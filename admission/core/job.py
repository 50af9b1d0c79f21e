"""What a request asks to run, and on whose behalf it is counted."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

from admission.core.count import Slack
from admission.core.doubt import Doubt
from admission.core.errors import invalid
from admission.core.inputs import Truncation
from admission.core.jsonbody import JsonObject
from admission.core.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, UNLIMITED
from admission.core.output import OutputAsk

Prompt_co = TypeVar("Prompt_co", covariant=True)
Other = TypeVar("Other")


@dataclass(frozen=True, slots=True)
class Job(Generic[Prompt_co]):
    """What one request asks to run. Its prompts are in whatever form its endpoint counts.

    The gate empties `prompts` once their count has begun, to free their memory.
    """

    prompts: Sequence[Prompt_co]
    # The client's field that holds them, which a refusal gives as its `param`.
    param: str
    # None where the client has no say in the output's length.
    output: OutputAsk | None = None
    truncation: Truncation | None = None
    # The `model` field, as it was given.
    model: Any = None
    # How far the usage may differ from the count, where the prompts are known only roughly.
    slack: Slack | None = None
    # Set if the prompts are a copy of the server's translation that has not been shown right.
    doubt: Doubt | None = None
    # The fields that would let the server cut, each with the value that forbids that. A field
    # whose value is None is to be left out.
    switches_to_disable: Mapping[str, object] = field(default_factory=dict)
    # Each prompt is followed by a token of output, though the request has no limit to set.
    generates_one_token: bool = False
    # The total cap binds only a job that sets this, which is the field that its refusal names.
    total_cap_param: str | None = None
    # The client's name for each field that it did not send itself, for the server's errors.
    renamed: Mapping[str, str] | None = None

    def with_prompts(self, prompts: Sequence[Other]) -> "Job[Other]":
        """Give the same job, with its prompts in another form."""
        return replace(cast("Job[Other]", self), prompts=prompts)


# Says what a parsed body asks to run.
Reader = Callable[[JsonObject], Job[Other]]


class ExpansionLimit:
    """How much a request may expand to, where a part of it is repeated for each of its prompts."""

    def __init__(self, request_bytes: int = UNLIMITED) -> None:
        self._most = FREE_EXPANSION_BYTES + MAX_EXPANSION * request_bytes
        self._spent = 0

    def spend(self, size: int) -> None:
        """Note so many more bytes, and raise if they are too many."""
        self._spent += size
        if self._spent > self._most:
            raise invalid(
                f"The request repeats so much for each of its prompts that it expands to over "
                f"{self._most} bytes, the limit for its size. Send fewer prompts at once."
            )


@dataclass(frozen=True, slots=True)
class Caller:
    """On whose behalf a count is made, and how far it need go. By default, the proxy's own."""

    model: str | None = None
    # The path that the client called, for a refusal that names it.
    path: str = ""
    # What the server is shown when it is asked for a count.
    headers: Mapping[str, str] = field(default_factory=dict)
    # It decides how advice is worded.
    user_agent: str = ""
    # The server's key is the client's to send, so a 401 is the client's to see.
    brings_key: bool = False
    # The prompts are a client's, so a 4xx is its mistake and no habit of the server's.
    is_client: bool = False
    # The bytes of the request.
    size: int = 0
    expansion_limit: ExpansionLimit = field(default_factory=ExpansionLimit)
    cap: int = UNLIMITED
    # The lowest limit that the settings put on a text to embed. The server does not know of it.
    least_limit: int = UNLIMITED
    # A prompt far beyond this many tokens gets a lower bound in place of its count.
    count_limit: int = UNLIMITED
    # The same for all the prompts of a request together.
    total_count_limit: int = UNLIMITED
    # A prompt that does not fit must be given its true size, though that costs more.
    needs_true_size: bool = False
    may_count_locally: bool = True
    # It is closed when the request has ended, reply and all.
    lifetime: ExitStack = field(default_factory=ExitStack)

    def for_a_test(self) -> "Caller":
        """Give the caller for a test of the proxy's own, which only borrows this client's key."""
        return Caller(headers=self.headers, brings_key=self.brings_key, lifetime=self.lifetime)
