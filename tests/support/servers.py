"""The tokenizer of the tests' servers, and texts of a known size."""

from functools import cache

from admission.counting.local import load_pretrained
from admission.testing.simulator import MODEL

tokenizer = cache(load_pretrained)


def tokens(text):
    return len(tokenizer(MODEL).encode(text, add_special_tokens=False))


def words(count):
    """A text of exactly `count` tokens."""
    return "a" + " a" * (count - 1) if count else ""
