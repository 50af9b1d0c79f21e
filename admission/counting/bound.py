"""Show that a huge text is far too long from its opening alone."""

from dataclasses import dataclass

from admission.counting.prompts import Encode

# Anything shorter is quick to count whole.
_LONG_CHARS = 100_000
# The cut edge of an opening can make a few tokens that the whole text does not have.
_EDGE_TOKENS = 32
# Exact counts are promised up to four times the cap; the fifth allows for uneven text.
_FAR_BEYOND = 5


def may_be_huge(chars: int, cap: int) -> bool:
    return chars > 8 * cap and chars > _LONG_CHARS


@dataclass(frozen=True, slots=True)
class Opening:
    """The first half of a long text. It is held as UTF-8, since one emoji quadruples a str."""

    half: bytes

    @classmethod
    def of(cls, text: str) -> "Opening":
        return cls(text[: len(text) // 2].encode(errors="replace"))

    async def lower_bound(self, cap: int, encode: Encode) -> int | None:
        """A count above `cap` that the text surely reaches, or None if it is worth counting."""
        reach = 2 * cap + 1000
        while reach < len(self.half):
            (ids,) = await encode([self.half[:reach].decode(errors="ignore")])
            seen = len(ids) - _EDGE_TOKENS
            if seen > cap:
                return seen if seen * 2 * len(self.half) > _FAR_BEYOND * cap * reach else None
            # Aim a quarter past the cap, at the density seen so far.
            reach = int(reach * min(max(1.25 * cap / max(seen, 1), 1.5), 32))
        return None


async def lower_bound(text: str, cap: int, encode: Encode) -> int | None:
    return await Opening.of(text).lower_bound(cap, encode) if may_be_huge(len(text), cap) else None
