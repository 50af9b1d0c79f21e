"""Decompress in bounded steps, so that a reader can stop a bomb at its own limit."""

import gzip
import io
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

CORRUPT = (OSError, EOFError, zlib.error, zstd.ZstdError, brotli.error)
# By file suffix.
OPENERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".zst": zstd.open}


def _gzip(data: bytes) -> Iterator[bytes]:
    return iter(partial(gzip.GzipFile(fileobj=io.BytesIO(data)).read, _STEP), b"")


def _zstd(data: bytes) -> Iterator[bytes]:
    return iter(partial(zstd.ZstdFile(io.BytesIO(data)).read, _STEP), b"")


def _deflate(data: bytes) -> Iterator[bytes]:
    decoder = zlib.decompressobj()
    while piece := decoder.decompress(data, _STEP):
        yield piece
        data = decoder.unconsumed_tail
    if not decoder.eof:
        raise EOFError


def _brotli(data: bytes) -> Iterator[bytes]:
    decoder = brotli.Decompressor()
    while not decoder.is_finished() and (piece := decoder.process(data, output_buffer_limit=_STEP)):
        yield piece
        data = b""
    if not decoder.is_finished():
        raise EOFError


# By Content-Encoding.
DECODERS = {"gzip": _gzip, "x-gzip": _gzip, "zstd": _zstd, "deflate": _deflate, "br": _brotli}
