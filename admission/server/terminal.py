"""A request as one short line that a person can follow, with the reason for any refusal."""

import time

from admission.core.errors import Code, Refusal
from admission.runtime.logs import coloured, printable
from admission.server.exchange import Exchange


def describe(exchange: Exchange, seconds: float) -> str:
    """Describe a request that has ended."""
    outcome, refusal = exchange.outcome()
    count = exchange.count
    scope = exchange.verdict.scope if exchange.verdict else None
    subject = scope.model if scope and scope.model else exchange.api.name

    columns = [time.strftime("%H:%M:%S"), subject[:60]]
    if count and scope:
        at_least = "at least " if count.is_lower_bound else ""
        columns.append(f"{at_least}{count.longest:,} of {scope.limit:,} tokens")
    if refusal:
        columns.append(outcome)
    else:
        columns.append(f"{outcome}, {exchange.status or 'cut off'}")
    columns.append(f"{seconds:.1f} s")
    if exchange.unread and not refusal:
        columns.append(f"unread: {', '.join(exchange.unread)}")

    line = printable("  ".join(columns))
    if refusal is None:
        return line
    reason = printable(f"         {refusal.code}: {_why(refusal)}")
    return f"{line}\n{coloured(reason)}"


def _why(refusal: Refusal) -> str:
    if refusal.excess:
        return f"Too long: {refusal.excess.detail}. {refusal.excess.advice}"
    if refusal.code is Code.INVALID_REQUEST:
        return "The client was told why."  # that message may quote the request
    return refusal.message
