"""What the gate says of a request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from admission.core.count import NO_COUNT, Count
from admission.core.endpoint import Identity
from admission.core.errors import Refusal
from admission.core.jsonbody import JsonObject
from admission.core.output import OutputLimit
from admission.core.unread import Place


class Scope(NamedTuple):
    """What a request was measured against."""

    model: str | None
    limit: int
    # Makes a sentence on how to raise the limit to so many tokens.
    advice: Callable[[int], str]


@dataclass(frozen=True, slots=True)
class Verdict:
    """A request is admitted unless its verdict has a refusal."""

    refusal: Refusal | None = None
    # It is empty if the request runs no counted prompt, or could not be counted.
    count: Count = NO_COUNT
    scope: Scope | None = None
    # Where it has text that the model will not read.
    unread: tuple[Place, ...] = ()

    # The rest is set only for a request that was counted and admitted.

    # The server that it was counted for. The verdict is void once that is gone.
    identity: Identity | None = None
    # The request or the server allows a cut, so the reply is checked before it is passed on.
    may_cut: bool = False
    # What is to be forwarded, if that is not the client's own bytes.
    changed_body: bytes | None = None
    # The output limit that was written into the body, if one was.
    output: OutputLimit | None = None
    # The client has set an output limit.
    has_own_output_limit: bool = False
    # Names each other change to the body.
    rewrote: tuple[str, ...] = ()
    # The reply, if counting has made it already.
    answer: bytes | None = None

    def summary(self) -> JsonObject:
        """Give the verdict as /admission/check and `check --json` show it."""
        summary: JsonObject = {"admit": self.refusal is None}
        summary |= dict.fromkeys(("prompt_tokens", "total_tokens", "max_tokens", "exact"))
        summary |= dict.fromkeys(("code", "limit", "over", "message"))
        if self.count:
            summary["prompt_tokens"] = self.count.longest
            summary["total_tokens"] = self.count.total
            summary["exact"] = self.count.exact
        if self.output:
            summary["max_tokens"] = self.output.tokens
        if self.refusal:
            summary["code"] = self.refusal.code
            summary["limit"] = self.refusal.limit
            summary["over"] = self.refusal.over
            summary["message"] = self.refusal.message
        summary["unread"] = list(self.unread)
        return summary
