"""What `run` says of refusals as they happen, so that nobody learns of them hours later."""

import sys
from collections import Counter

from admission.core.errors import Code, Refusal
from admission.proof.verdict.checks import lacks_a_model
from admission.runtime.logs import printable
from admission.server.exchange import Exchange

_MOST_SHOWN = 20
_RETRIES_THAT_TELL = 3


def say(text: str) -> None:
    """Print a line of `run`'s own, apart from its command's output."""
    print(printable(text), file=sys.stderr, flush=True)


class Notices:
    """Hears of each refusal during one run."""

    def __init__(self, refusal_status: int) -> None:
        self._may_advise_a_status = refusal_status != 400
        self._shown = 0
        self._times_too_long = Counter[tuple[str, ...]]()

    def on_refusal(self, exchange: Exchange, refusal: Refusal) -> None:
        """Report a refusal, which has not been sent yet."""
        if not refusal.blames_client:
            return
        if refusal.server_status == 404 and exchange.model:
            # `run` points every client at the proxy, a hosted judge's too.
            refusal.add_advice(lacks_a_model([exchange.model]))
        self._shown += 1
        if self._shown <= _MOST_SHOWN:
            say(f"admission-proxy refused request {exchange.id}: {refusal.message[:500]}")
        elif self._shown == _MOST_SHOWN + 1:
            say("admission-proxy refused more requests, which the report will list.")
        if refusal.code is Code.CONTEXT_LENGTH_EXCEEDED and self._may_advise_a_status:
            self._note_retry(exchange.fingerprints)

    def _note_retry(self, fingerprints: tuple[str, ...]) -> None:
        self._times_too_long[fingerprints] += 1
        if self._times_too_long[fingerprints] == _RETRIES_THAT_TELL:
            self._may_advise_a_status = False
            say(
                "One prompt has been refused three times. This client may retry a 422 without "
                "end, and need --refusal-status 400."
            )
