"""Show that a huge text is far too long from its opening alone."""

from dataclasses import dataclass

from admission.core.errors import uncountable
from admission.counting.prompts import Encode

# Anything shorter is quick to count whole.
_LONG_CHARS = 100_000
# The cut edge of an opening can make a few tokens that the whole text does not have.
_EDGE_TOKENS = 32
# Exact counts are promised up to four times the cap; the fifth allows for uneven text.
_FAR_BEYOND = 5
# A tokenizer can take 80 times a text's size in memory, so it is given no more at once.
_MOST_BYTES = 6_000_000


def may_be_huge(chars: int, cap: int) -> bool:
    return chars > 8 * cap and chars > _LONG_CHARS


def check_can_tokenize(text: str, cap: int) -> None:
    most = _most_bytes(cap)
    if len(text) > most // 4 and len(_first_bytes(text, most + 1)) > most:
        why = f"it is over the {most} bytes that --tokenizer takes, yet has few tokens in those"
        raise uncountable("prompt", why)


@dataclass(frozen=True, slots=True)
class Opening:
    """The start of a long text. It is held as UTF-8, since one emoji quadruples a str."""

    start: bytes
    # It is half of the text. Otherwise the text is too large to be worth counting whole.
    is_half: bool

    @classmethod
    def of(cls, text: str, cap: int) -> "Opening":
        most = _most_bytes(cap)
        start = _first_bytes(text, most + 1)
        is_half = len(start) <= most
        return cls(start[: len(start) // 2 if is_half else most], is_half)

    async def lower_bound(self, cap: int, encode: Encode) -> int | None:
        """A count above `cap` that the text surely reaches, or None if it is worth counting."""
        reach, size = 2 * cap + 1000, len(self.start)
        while reach < size or not self.is_half:
            (ids,) = await encode([self.start[:reach].decode(errors="ignore")])
            seen = len(ids) - _EDGE_TOKENS
            if seen > cap:
                is_far = seen * 2 * size > _FAR_BEYOND * cap * reach
                return seen if is_far or not self.is_half else None
            if reach >= size:
                break
            # Aim a quarter past the cap, at the density seen so far.
            reach = int(reach * min(max(1.25 * cap / max(seen, 1), 1.5), 32))
        return None


async def lower_bound(text: str, cap: int, encode: Encode) -> int | None:
    if not may_be_huge(len(text), cap):
        return None
    return await Opening.of(text, cap).lower_bound(cap, encode)


def _most_bytes(cap: int) -> int:
    return max(_MOST_BYTES, 8 * cap)


def _first_bytes(text: str, size: int) -> bytes:
    return text[:size].encode(errors="replace")[:size]
