"""Catch the refusal that a rule raises."""

import pytest

from admission.core.errors import Refusal


def refusal_from(rule, *arguments, **options):
    with pytest.raises(Refusal) as caught:
        rule(*arguments, **options)
    return caught.value
