"""The context length to advise. One that only just holds a prompt gives a stump of an answer."""

import math
from collections.abc import Callable

from admission.core.limits import UNLIMITED

_LEAST_ROOM = 512
_ROUND_NUMBER = 1024


def roomy_length(needed: int, most: int = UNLIMITED) -> int:
    """Give a round length with a quarter to spare, if the model allows that much."""
    with_room = needed + max(needed // 4, _LEAST_ROOM)
    return min(math.ceil(with_room / _ROUND_NUMBER) * _ROUND_NUMBER, most)


def advice_on_context(needed: int, trained_len: int, change: Callable[[int], str]) -> str:
    """Word the advice for a model whose own length is known. `change` says how to set a length."""
    if needed > trained_len:
        return f"The model was trained for {trained_len} tokens, so no setting would do."
    length = roomy_length(needed, trained_len)
    advice = f"For a longer context, {change(length)}."
    if length == trained_len:
        advice += " That is all that the model allows, so the prompt may need shortening too."
    return advice
