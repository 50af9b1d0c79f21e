"""Show that a huge text is far too long from its opening alone.

Tokenizing 30 MB takes seconds, and nobody needs its exact size. So ever longer openings are
tokenized until one passes the *count limit*, which is about the longest prompt that could be
admitted. If the whole text is then far beyond that limit, the opening's size serves as a lower
bound. A text that is only somewhat too long is counted whole, since its sender can use the figure.
"""

from dataclasses import dataclass

from admission.core.errors import uncountable
from admission.counting.prompts import Encode

# Anything shorter is quick to count whole.
_LONG_CHARS = 100_000
# The cut edge of an opening can make a few tokens that the whole text does not have.
_EDGE_TOKENS = 32
# Exact counts are promised up to four times the limit; the fifth allows for uneven text.
_FAR_BEYOND = 5
# A tokenizer can take 80 times a text's size in memory, so it is given no more at once.
_MOST_BYTES = 6_000_000
# Few texts have more characters than this to a token.
_CHARS_PER_TOKEN = 8
_MOST_BYTES_PER_CHAR = 4


def may_be_huge(chars: int, count_limit: int) -> bool:
    """Whether a text is long enough for a bound to be worth trying."""
    return chars > _CHARS_PER_TOKEN * count_limit and chars > _LONG_CHARS


def check_can_tokenize(text: str, count_limit: int) -> None:
    """Raise if a text is too large to be tokenized in this process."""
    most = _most_bytes(count_limit)
    if len(text) * _MOST_BYTES_PER_CHAR > most and len(_first_bytes(text, most + 1)) > most:
        why = f"it is over the {most} bytes that --tokenizer takes, yet has few tokens in those"
        raise uncountable("prompt", why)


@dataclass(frozen=True, slots=True)
class Opening:
    """The start of a long text. It is held as UTF-8, since one emoji quadruples a str."""

    start: bytes
    # It is half of the text. Otherwise the text is too large to be worth counting whole.
    is_half: bool

    @classmethod
    def of(cls, text: str, count_limit: int) -> "Opening":
        most = _most_bytes(count_limit)
        start = _first_bytes(text, most + 1)
        if len(start) > most:
            return cls(start[:most], is_half=False)
        return cls(start[: len(start) // 2], is_half=True)

    async def lower_bound(self, count_limit: int, encode: Encode) -> int | None:
        """Give a count above the limit that the text surely reaches, or None to count it whole."""
        size = len(self.start)
        tried_bytes = 2 * count_limit + 1000
        # Past half of the text, counting it whole costs no more.
        while tried_bytes < size or not self.is_half:
            (ids,) = await encode([self.start[:tried_bytes].decode(errors="ignore")])
            tokens = len(ids) - _EDGE_TOKENS
            if tokens > count_limit:
                estimate_of_whole = tokens * 2 * size / tried_bytes
                is_near = self.is_half and estimate_of_whole <= _FAR_BEYOND * count_limit
                return None if is_near else tokens
            if tried_bytes >= size:
                break
            # Aim a quarter past the limit, at the density seen so far.
            growth = 1.25 * count_limit / max(tokens, 1)
            tried_bytes = int(tried_bytes * min(max(growth, 1.5), 32))
        return None


async def lower_bound(text: str, count_limit: int, encode: Encode) -> int | None:
    """Give a lower bound for a text that is far beyond the limit, and None for any other."""
    if not may_be_huge(len(text), count_limit):
        return None
    return await Opening.of(text, count_limit).lower_bound(count_limit, encode)


def _most_bytes(count_limit: int) -> int:
    return max(_MOST_BYTES, _CHARS_PER_TOKEN * count_limit)


def _first_bytes(text: str, size: int) -> bytes:
    return text[:size].encode(errors="replace")[:size]
