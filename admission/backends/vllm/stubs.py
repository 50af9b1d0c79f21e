"""A *stub* is a few characters that stand for a decision's state.

vLLM has no route that counts a decision, and each model has a prompt of its own. So the proxy sends
the questions with a stub for the state, and adds the tokens that the state has beyond the stub.

That is exact if the stub meets the rest of the prompt as the state would. A tokenizer joins
punctuation and white space across such a seam, but not words. So a stub keeps the marks at both
ends of the state, and has one letter for all that lies between:

    state    {"pump": 3, "note": "It leaks."}
    stub     {"a."}

States that begin and end alike thus share a stub, whose usage needs to be asked for only once.
"""

from typing import NamedTuple

# A longer run of marks than this is shortened, and the count is then not exact.
_LONGEST_EDGE = 256
# Where the marks alone do not settle the seam, so many characters of the state are kept.
_KEPT_CHARS = 32


class Stub(NamedTuple):
    text: str
    is_exact: bool = True


def stub_of(state: str) -> Stub:
    """Make the stub for a state, as it is written in the prompt."""
    opening = _marks_at_the_start(state[: _LONGEST_EDGE + 1])
    closing = _marks_at_the_start(state[-_LONGEST_EDGE - 1 :][::-1])[::-1]
    if len(state) <= _LONGEST_EDGE and opening == state:
        return Stub(state)
    is_exact = max(len(opening), len(closing)) <= _LONGEST_EDGE
    # A template may trim white space, which would otherwise be part of the first word's token.
    if opening[:1].isspace():
        opening = state[: len(opening) + _KEPT_CHARS] + " "
    # The state may end in a special token, which joins with nothing.
    if closing.rstrip().endswith(">"):
        closing = " " + state[-len(closing) - _KEPT_CHARS :]
    return Stub(f"{opening}a{closing}", is_exact)


def _marks_at_the_start(text: str) -> str:
    """Give all that comes before the first letter or digit."""
    for index, character in enumerate(text):
        if character.isalnum():
            return text[:index]
    return text
