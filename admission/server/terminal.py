"""A request as one short line that a person can follow, with the reason for any refusal."""

import time

from admission.core.errors import Code
from admission.runtime.logs import coloured, printable
from admission.server.exchange import Exchange


def describe(exchange: Exchange, seconds: float) -> str:
    (outcome, refusal), count = exchange.outcome(), exchange.count
    scope = exchange.verdict.scope if exchange.verdict else None
    words = [time.strftime("%H:%M:%S"), ((scope and scope.model) or exchange.api.name)[:60]]
    if count and scope:
        words.append(
            f"{'at least ' * count.is_lower_bound}{count.longest:,} of {scope.limit:,} tokens"
        )
    words += [
        outcome if refusal else f"{outcome}, {exchange.status or 'cut off'}",
        f"{seconds:.1f} s",
    ]
    if exchange.unread and not refusal:
        words.append(f"unread: {', '.join(exchange.unread)}")
    line = printable("  ".join(words))
    if not refusal:
        return line
    # That message may quote the request.
    why = "The client was told why." if refusal.code is Code.INVALID_REQUEST else refusal.message
    if refusal.excess:
        why = f"Too long: {refusal.excess.detail}. {refusal.excess.advice}"
    return f"{line}\n{coloured(printable(f'         {refusal.code}: {why}'))}"
