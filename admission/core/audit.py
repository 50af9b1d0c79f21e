"""What a reply's usage says of the count that its request was admitted on."""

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


Audit = Confirmed | Short | Over | Unchecked


def audit(count: Count, usage: int | None) -> Audit:
    """Compare the prompt tokens that a reply reports with the request's count."""
    if not count or usage is None:
        return Unchecked()
    if usage < count.usage_range.start:
        return Short()
    if usage >= count.usage_range.stop:
        return Over()
    if count.exact and usage != count.total:
        return Unchecked()  # it is the usage of only some of the prompts
    return Confirmed()
