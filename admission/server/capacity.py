"""How many requests and bytes are held. There is no queue: what does not fit is refused at once."""

import asyncio
from contextlib import ExitStack

from admission.core.errors import Code, Refusal


class Capacity:
    max_requests = max_bytes = 0
    # What is held now.
    requests = bytes = 0

    def __init__(self) -> None:
        self.reading = asyncio.Lock()


class Reservation:
    """One request's share of the capacity, given back on leaving the `with` block."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._bytes = 0
        # Holds whatever else must be given back then.
        self.lifetime = ExitStack()

    def __enter__(self) -> "Reservation":
        capacity = self._capacity
        if capacity.requests >= capacity.max_requests:
            message = f"The proxy has {capacity.requests} requests in progress (--max-inflight)."
            raise Refusal(Code.OVERLOADED, message)
        capacity.requests += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._capacity.requests -= 1
        self.add(-self._bytes)
        self.lifetime.close()

    async def take_turn(self) -> None:
        """Large bodies take one piece a turn between them, or each turn would read them all."""
        async with self._capacity.reading:
            await asyncio.sleep(0)

    def check_room(self, size: int) -> None:
        capacity = self._capacity
        if capacity.bytes + size > capacity.max_bytes:
            raise Refusal(
                Code.OVERLOADED,
                f"The request bodies held would pass {capacity.max_bytes} bytes "
                "(--max-buffered-bytes).",
            )

    def hold(self, size: int) -> None:
        self.check_room(size)
        self.add(size)

    def hold_derived(self, size: int) -> None:
        """For what is made from the body. A request that is alone is never refused for it."""
        if size > 0 and self._capacity.bytes > self._bytes:
            self.check_room(size)
        self.add(size)

    def add(self, size: int) -> None:
        """Charge for what cannot be refused any more, or with a negative size, give back."""
        self._bytes += size
        self._capacity.bytes += size
