"""The types that every request passes through: an Api reads it into a Job, which gets a verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from admission.errors import Refusal
from admission.jsonbody import JsonObject, parse_object
from admission.policy.inputs import Truncation
from admission.policy.limits import Count
from admission.policy.output import OutputAsk, OutputLimit

Prompts_co = TypeVar("Prompts_co", covariant=True)
# Makes an error's body, from the refusal, its HTTP status and the count if there was one.
Envelope = Callable[[Refusal, int, Count | None], JsonObject]


@dataclass(slots=True)
class Job(Generic[Prompts_co]):
    """What one request asks to run. The form of its prompts is between its Api and its Backend."""

    prompts: Sequence[Prompts_co]
    # The client's field that holds them.
    param: str
    # None where the client has no say in the output's length.
    output: OutputAsk | None = None
    truncation: Truncation | None = None
    # The `model` field, as it was given.
    model: Any = None
    # False where the server will render more or less than the prompts show.
    exact: bool = True
    # False where the bill is for only some of the prompts, and so says nothing of the count.
    billed_whole: bool = True
    # Each prompt is followed by a token of output, though the request has no limit to set.
    answers: bool = False
    # The field to blame if the prompts together pass the total cap, where that cap applies.
    total_param: str | None = None
    # The client's name for each field that it did not send itself, for the server's errors.
    renamed: Mapping[str, str] | None = None
    # Names the prompt at an index, where `param[index]` would not.
    label: Callable[[int], str] | None = None
    # Clients of this API work out how much to drop from the size in the refusal.
    needs_true_size: bool = False
    # Set by the gate: the request or the server allows a cut.
    may_cut: bool = False

    def name_of(self, index: int, count: Count) -> str | None:
        """The client's name for one of several prompts."""
        if self.label:
            return self.label(index)
        several = index > 0 or len(count.prompts) > 1
        return f"{self.param}[{index}]" if several and not self.total_param else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Api:
    """One wire API: its paths, how its body is read, where its bill is, and its errors' shape."""

    # Its usual path. It is one of a fixed few, so that it can label a metric.
    name: str
    envelope: Envelope
    # The other paths that it answers to.
    aliases: tuple[str, ...] = ()
    parse: Callable[[bytes], JsonObject] = parse_object
    # None for an API whose requests are forwarded with no count.
    read: Callable[[JsonObject], Job[Any]] | None = None
    # The fields of a body that the model reads.
    content: tuple[str, ...] = ()
    # The key in a reply under which the prompt's tokens are billed.
    bill: str = "usage"
    # Adds the counts to a reply that was held back to be checked.
    annotate: Callable[[bytes, Count], bytes] | None = None
    invalid_status: int = 400
    # Further headers that must repeat the request's id.
    id_headers: tuple[str, ...] = ()
    # False for an API that is known to run no prompt.
    runs_prompts: bool = True
    # Its bodies are files of any size, which are passed on as they arrive.
    uploads: bool = False
    # A sentence on what the proxy needs in order to count it, for where it is closed.
    needs: str = ""
    # The smallest request that runs, for `doctor`.
    sample: JsonObject | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return self.name, *self.aliases


@dataclass(frozen=True, slots=True)
class Admit:
    """The verdict that forwards a request. The count is empty if it runs no counted prompt."""

    count: Count
    body: bytes
    # The output limit that was written into the body, if one was.
    output: OutputLimit | None = None
    # The request or the server allows a cut, so the reply is checked before it is passed on.
    may_cut: bool = False

    def summary(self) -> JsonObject:
        return _summary(self.count, self.output, None)


@dataclass(frozen=True, slots=True)
class Refuse:
    """The verdict that stops a request. The count is empty if none could be made."""

    refusal: Refusal
    count: Count = field(default_factory=Count.none)

    def summary(self) -> JsonObject:
        return _summary(self.count, None, self.refusal)


Verdict = Admit | Refuse


def _summary(count: Count, output: OutputLimit | None, refusal: Refusal | None) -> JsonObject:
    return {
        "admit": refusal is None,
        "prompt_tokens": count.longest if count else None,
        "total_tokens": count.total if count else None,
        "max_tokens": output.tokens if output else None,
        "exact": count.exact if count else None,
        "code": refusal.code if refusal else None,
        "limit": refusal.limit if refusal else None,
        "over": refusal.over if refusal else None,
        "message": refusal.message if refusal else None,
    }
