"""Which headers cross the proxy, and in what form."""

from functools import cache

from multidict import CIMultiDict, CIMultiDictProxy

# RFC 9110, section 7.6.1, and the two that address a proxy.
_HOP_BY_HOP = (
    "Keep-Alive",
    "Proxy-Connection",
    "TE",
    "Trailer",
    "Transfer-Encoding",
    "Upgrade",
    "Proxy-Authenticate",
    "Proxy-Authorization",
)
# aiohttp reads bytes that are not UTF-8 as surrogates, and cannot write those. HTTP's older
# charset is Latin-1.
_SURROGATES_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


def end_to_end(headers: CIMultiDictProxy[str], also_drop: tuple[str, ...] = ()) -> CIMultiDict[str]:
    """The headers to pass on, in their order."""
    kept, dropped = headers.copy(), _with_hop_by_hop(also_drop)
    if connection := kept.popall("Connection", None):
        dropped |= {name.strip().lower() for name in ",".join(connection).split(",")}
    for name in dropped.intersection(map(str.lower, kept)):
        del kept[name]
    if "".join(kept.values()).isascii():
        return kept
    return CIMultiDict((name, writable(value)) for name, value in kept.items())


@cache
def _with_hop_by_hop(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(str.lower, _HOP_BY_HOP + names))


def writable(value: str) -> str:
    return value if value.isascii() else value.translate(_SURROGATES_AS_LATIN_1)
