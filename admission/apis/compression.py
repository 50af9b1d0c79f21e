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
    """Decompresses one body, as its pieces arrive."""

    def __init__(self, encoding: str) -> None:
        self._new_member = ENCODINGS[encoding]
        self._member = self._new_member()
        self._is_brotli = encoding == "br"

    @property
    def ended(self) -> bool:
        if self._is_brotli:
            return bool(self._member.is_finished())
        return bool(self._member.eof)

    def feed(self, piece: bytes) -> Iterator[bytes]:
        """Decompress a piece in steps, some of which give nothing. It raises one of CORRUPT."""
        for start in range(0, len(piece), _BITE):
            rest = piece[start : start + _BITE]
            has_more = True
            while has_more:
                output, rest = self._step(rest)
                yield output
                # With no input left, a decompressor may still hold output that a step cut short.
                has_more = bool(rest) or (bool(output) and not self.ended)

    def _step(self, data: bytes) -> tuple[bytes, bytes]:
        """Give some output, and the input that is left."""
        if self._is_brotli:
            return self._member.process(data, output_buffer_limit=_STEP), b""
        if self.ended:
            # gzip and zstd allow several members, and gzip allows zeros after one.
            data = data.lstrip(b"\0")
            if not data:
                return b"", b""
            self._member = self._new_member()
        output = self._member.decompress(data, _STEP)
        if self._member.eof:
            return output, self._member.unused_data
        return output, getattr(self._member, "unconsumed_tail", b"")  # zstd keeps that itself
