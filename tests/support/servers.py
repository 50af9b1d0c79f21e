"""The tokenizer of the tests' servers, and texts of a known size."""

from functools import cache

from admission.testing.simulator import MODEL
from admission.tokenizer.local import load_pretrained

tokenizer = cache(load_pretrained)


def tokens(text):
    return len(tokenizer(MODEL).encode(text, add_special_tokens=False))


def words(count):
    """A text of exactly `count` tokens."""
    return "a" + " a" * (count - 1) if count else ""
