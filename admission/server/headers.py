"""Which headers cross the proxy, and in what form."""

from multidict import CIMultiDict, CIMultiDictProxy

# RFC 9110, section 7.6.1, and the two that address a proxy.
_HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "proxy-authenticate",
        "proxy-authorization",
    }
)
# aiohttp reads bytes that are not UTF-8 as surrogates, and cannot write those. HTTP's older
# charset is Latin-1.
_SURROGATES_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


def end_to_end(headers: CIMultiDictProxy[str], also_drop: tuple[str, ...] = ()) -> CIMultiDict[str]:
    """The headers to pass on, in their order. `also_drop` is in lower case."""
    dropped = _HOP_BY_HOP.union(also_drop)
    for line in headers.getall("Connection", ()):
        dropped |= {name.strip().lower() for name in line.split(",")}
    return CIMultiDict(
        [
            (name, value if value.isascii() else writable(value))
            for name, value in headers.items()
            if name.lower() not in dropped
        ]
    )


def writable(value: str) -> str:
    return value.translate(_SURROGATES_AS_LATIN_1)
