"""Show that a huge text is far too long from its opening alone."""

from admission.counting.prompts import Encode

# Anything shorter is quick to count whole.
_LONG_CHARS = 100_000
# The cut edge of an opening can make a few tokens that the whole text does not have.
_EDGE_TOKENS = 32
# Exact counts are promised up to four times the cap; the fifth allows for uneven text.
_FAR_BEYOND = 5


def may_be_huge(chars: int, cap: int) -> bool:
    return chars > max(8 * cap, _LONG_CHARS)


async def lower_bound(text: str, cap: int, encode: Encode) -> int | None:
    """A count above `cap` that the text surely reaches, or None if it is worth counting whole."""
    if not may_be_huge(len(text), cap):
        return None
    reach = 2 * cap + 1000
    while 2 * reach < len(text):
        (ids,) = await encode([text[:reach]])
        seen = len(ids) - _EDGE_TOKENS
        if seen > cap:
            return seen if seen * len(text) > _FAR_BEYOND * cap * reach else None
        # Aim a quarter past the cap, at the density seen so far.
        reach = int(reach * min(max(1.25 * cap / max(seen, 1), 1.5), 32))
    return None
