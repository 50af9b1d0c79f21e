"""Tell one server that has changed from several that share an address and differ.

A count holds only for the server that made it. Behind a load balancer, the proxy sees each
difference between replicas as a restart, and turns requests away while it checks.
"""

import time

from cachetools import TTLCache

from admission.runtime.logs import log

# A server that goes back within this time to what it was before has not merely been restarted.
_MEMORY_SECONDS = 60
_ALTERNATES = (
    "the server's answers keep changing back and forth, as they do when replicas that differ "
    "share one address; make the replicas alike, or run one proxy beside each"
)


class Changes:
    """The signatures that one address has given of late."""

    def __init__(self) -> None:
        self._latest: str | None = None
        self._recent: TTLCache[str, None] = TTLCache(16, _MEMORY_SECONDS)
        self._alternates_until = 0.0

    def note(self, signature: object) -> None:
        """Note what the server has just said of itself."""
        seen = repr(signature)
        has_gone_back = seen != self._latest and seen in self._recent
        if has_gone_back:
            if not self._alternates:
                both = [text[:500] for text in (self._latest or "", seen)]
                log("error", "replicas_differ", reason=_ALTERNATES, seen=both)
            self._alternates_until = time.monotonic() + _MEMORY_SECONDS
        self._latest = seen
        self._recent[seen] = None

    def explain(self, change: str) -> str:
        """Give the reason to state for a change: that sentence, unless replicas are the cause."""
        return _ALTERNATES if self._alternates else change

    @property
    def _alternates(self) -> bool:
        return time.monotonic() < self._alternates_until
