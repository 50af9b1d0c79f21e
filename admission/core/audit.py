"""What a reply's bill says of the count that its request was admitted on."""

from dataclasses import dataclass

from admission.core.count import Count


@dataclass(frozen=True)
class Confirmed:
    """The server read as much as was counted."""


@dataclass(frozen=True)
class Short:
    """The server read less than was counted, so it may have cut the prompt."""


@dataclass(frozen=True)
class Over:
    """The server read more than was counted, so the count is wrong."""


@dataclass(frozen=True)
class Unchecked:
    """The reply says nothing either way."""

    why: str


Audit = Confirmed | Short | Over | Unchecked


def audit(count: Count, bill: int | None) -> Audit:
    if not count:
        return Unchecked("the request was not counted")
    if bill is None:
        return Unchecked("the reply reports no usage")
    if bill < count.usage_range.start:
        return Short()
    if bill >= count.usage_range.stop:
        return Over()
    if count.exact and bill != count.total:
        return Unchecked("the reply reports the usage of only some of the prompts")
    return Confirmed()
