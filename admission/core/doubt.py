"""Counts that rest on the proxy's copy of a server's translation.

Some servers will not count a request in the API in which it came. The proxy then restates it as the
server is known to, and counts that *copy*. A new release may translate otherwise. So such a count
is exact only where `make test-drift` has shown the copy right. Anywhere else it is in *doubt*: it
is inexact until a reply's usage has equalled the count of a request of the same form.
"""

from collections.abc import Hashable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from admission.core.count import Count, Slack
from admission.core.facts import LASTING, Facts


class Doubt(NamedTuple):
    """Why a count is not yet exact."""

    # It is the same for all requests that the server translates by the same rules.
    form: Hashable
    # How far the usage may lie from the count until then.
    slack: Slack


class _Finding(Enum):
    AGREED = auto()
    DIFFERED = auto()


class Confirmations:
    """What the usage in one server's replies has shown of each form.

    A finding does not expire, since every later reply of that form tests it again.
    """

    def __init__(self) -> None:
        self._findings = Facts(seconds=LASTING)
        # The APIs on which a count that was called exact has been found wrong.
        self.disproved_apis: set[str] = set()

    def settle(self, count: Count, doubt: Doubt | None) -> Count:
        """Give a count as exact or not, by what is known of its form."""
        if doubt is None or count.is_lower_bound:
            return count
        count = replace(count, doubted_form=doubt.form)
        if self._findings.get(doubt.form) is _Finding.AGREED:
            return count
        return count.within(doubt.slack)

    def note(self, count: Count, usage: int | None) -> None:
        """Learn from a reply. A form that has differed once is never confirmed."""
        form = count.doubted_form
        if form is None or usage is None:
            return
        if usage != count.total:
            self._findings.put(form, _Finding.DIFFERED)
        elif self._findings.get(form) is None:
            self._findings.put(form, _Finding.AGREED)
