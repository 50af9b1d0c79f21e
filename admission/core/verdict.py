"""The two things that the gate can say of a request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from admission.core.count import NO_COUNT, Count
from admission.core.errors import Refusal
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputLimit
from admission.core.server import Identity
from admission.core.unread import Place


class Scope(NamedTuple):
    """What a request was measured against."""

    model: str | None
    limit: int
    # A sentence on how to raise the limit to so many tokens.
    advice: Callable[[int], str]


@dataclass(frozen=True, slots=True)
class Admit:
    """The verdict that forwards a request. The count is empty if it runs no counted prompt."""

    body: bytes
    count: Count = NO_COUNT
    # The server that it was counted for. The verdict is void once that is gone.
    identity: Identity | None = None
    # The output limit that was written into the body, if one was.
    output: OutputLimit | None = None
    # The request or the server allows a cut, so the reply is checked before it is passed on.
    may_cut: bool = False
    # Where it has text that the model will not read.
    unread: tuple[Place, ...] = ()
    scope: Scope | None = None
    # Names each change to the body, apart from its output limit.
    rewrote: tuple[str, ...] = ()
    # The reply, if counting has made it already.
    answer: bytes | None = None


@dataclass(frozen=True, slots=True)
class Refuse:
    """The verdict that stops a request. The count is empty if none could be made."""

    refusal: Refusal
    count: Count = NO_COUNT
    unread: tuple[Place, ...] = ()
    scope: Scope | None = None


Verdict = Admit | Refuse


def summary(verdict: Verdict) -> JsonObject:
    count, output = verdict.count, verdict.output if isinstance(verdict, Admit) else None
    refusal = verdict.refusal if isinstance(verdict, Refuse) else None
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
        "unread": list(verdict.unread),
    }
