"""Which headers cross the proxy, and in what form."""

from multidict import CIMultiDict, CIMultiDictProxy

# RFC 9110, section 7.6.1, and the two that address a proxy.
_HOP_BY_HOP = (
    "Connection",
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
    named = ",".join(headers.getall("Connection", ())).split(",")
    dropped = {name.strip().lower() for name in (*_HOP_BY_HOP, *also_drop, *named)}
    kept = ((name, value) for name, value in headers.items() if name.lower() not in dropped)
    return CIMultiDict((name, writable(value)) for name, value in kept)


def encoding_of(headers: CIMultiDictProxy[str]) -> str:
    """It is empty for a body that is not compressed."""
    encoding = ",".join(headers.getall("Content-Encoding", ())).strip().lower()
    return "" if encoding == "identity" else encoding


def writable(value: str) -> str:
    """Give a header's value in a form that aiohttp can send on."""
    return value if value.isascii() else value.translate(_SURROGATES_AS_LATIN_1)
