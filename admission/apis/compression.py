"""Decompress in bounded steps, so that a reader can stop a bomb at its own limit."""

import gzip
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_STEP = 1 << 20
# What a member leaves unused is copied, so many tiny members in one large piece would be slow.
_BITE = 1 << 14

CORRUPT = (OSError, EOFError, zlib.error, zstd.ZstdError, brotli.error)
# By file suffix.
OPENERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".zst": zstd.open}
# By Content-Encoding.
ENCODINGS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(("gzip", "x-gzip"), partial(zlib.decompressobj, 16 + zlib.MAX_WBITS)),
    "zstd": zstd.ZstdDecompressor,
    "deflate": zlib.decompressobj,
    "br": brotli.Decompressor,
}


class Decoder:
    """Of one body, as its pieces arrive."""

    def __init__(self, encoding: str) -> None:
        self._begin = ENCODINGS[encoding]
        self._member = self._begin()
        self._is_brotli = encoding == "br"

    @property
    def ended(self) -> bool:
        return bool(self._member.is_finished() if self._is_brotli else self._member.eof)

    def feed(self, piece: bytes) -> Iterator[bytes]:
        """Each step is little work, and may give nothing. It raises one of CORRUPT."""
        for start in range(0, len(piece), _BITE):
            data, out = piece[start : start + _BITE], b""
            while data or (out and not self.ended):
                out, data = self._step(data)
                yield out

    def _step(self, data: bytes) -> tuple[bytes, bytes]:
        """Some output, and the input that is left."""
        if self._is_brotli:
            return self._member.process(data, output_buffer_limit=_STEP), b""
        if self.ended:  # gzip and zstd allow several members, and gzip allows zeros after one
            if not (data := data.lstrip(b"\0")):
                return b"", b""
            self._member = self._begin()
        member = self._member
        out = member.decompress(data, _STEP)
        return out, member.unused_data if member.eof else getattr(member, "unconsumed_tail", b"")
