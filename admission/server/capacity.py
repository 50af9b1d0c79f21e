"""How many requests and bytes are held. There is no queue: what does not fit is refused at once."""

from contextlib import ExitStack

from admission.core.errors import Code, Refusal


class Capacity:
    """The limits on all requests together, and what is held now."""

    def __init__(self) -> None:
        self.max_requests = 0
        self.max_bytes = 0
        self.requests = 0
        self.bytes = 0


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

    def check_room(self, size: int) -> None:
        """Raise unless so many more bytes would fit."""
        capacity = self._capacity
        if capacity.bytes + size > capacity.max_bytes:
            raise Refusal(
                Code.OVERLOADED,
                f"The request bodies held would pass {capacity.max_bytes} bytes "
                "(--max-buffered-bytes).",
            )

    def hold(self, size: int) -> None:
        """Charge for so many bytes, or raise."""
        self.check_room(size)
        self.add(size)

    def hold_derived(self, size: int) -> None:
        """Charge for what is made from the body. A request that is alone is never refused."""
        others_hold_some = self._capacity.bytes > self._bytes
        if size > 0 and others_hold_some:
            self.check_room(size)
        self.add(size)

    def add(self, size: int) -> None:
        """Charge for what cannot be refused any more, or with a negative size, give back."""
        self._bytes += size
        self._capacity.bytes += size


class Body:
    """A request's bytes, which are charged to its reservation for as long as they are held.

    A reply can take minutes, so nothing else may keep a reference to them past their sending.
    """

    def __init__(self, content: bytes, reservation: Reservation) -> None:
        """`content` has been charged for already."""
        self.content = content
        self._reservation = reservation

    def change_to(self, content: bytes) -> None:
        self._reservation.hold_derived(len(content) - len(self.content))
        self.content = content

    def release(self) -> None:
        self.change_to(b"")
