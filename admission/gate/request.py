"""A request as the gate gets it, and the charge for the memory that judging it takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from admission.config.settings import Cap
from admission.core.job import Caller
from admission.core.jsonbody import parsing_charge
from admission.runtime import workers


def charge_nothing(size: int) -> None:
    """For a request that has no memory budget, such as one of the proxy's own."""


@dataclass(frozen=True, slots=True)
class Request:
    """A body, and what the gate must know of who sent it."""

    body: bytes
    content_type: str = "application/json"
    caller: Caller = field(default_factory=Caller)
    # This client's own cap, if it has one.
    cap: Cap | None = None
    # Charges bytes to the memory budget, or raises. A negative size gives them back.
    charge: Callable[[int], None] = charge_nothing
    # The ledger needs a fingerprint of each prompt, whatever the verdict.
    needs_fingerprints: bool = False

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Charge for so many bytes until the block ends."""
        self.charge(size)
        try:
            yield
        finally:
            self.charge(-size)

    async def work_on_body(self, work: Callable[[], workers.Result]) -> workers.Result:
        """Run work that parses the body, on a thread if it is large, and if there is the memory."""
        with self.holding(parsing_charge(len(self.body))):
            return await workers.run(len(self.body), work)
