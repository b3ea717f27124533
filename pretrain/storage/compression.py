"""Reading through gzip, bz2, xz and zstd, which are known by their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import IO, Any

from pretrain.errors import UserError, brief

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
MAX_EXPANSION = 250
"""Text shrinks to about a quarter, and padded examples to a twentieth."""
FREE_BYTES = 1 << 26

_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda raw: _to_the_end(bz2.BZ2File(raw)),
    rb"\xfd7zXZ\x00": lambda raw: _to_the_end(lzma.LZMAFile(raw)),  # noqa: SIM115
    # Large public dumps are written with `zstd --long=31`.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda raw: zstd.open(
        raw, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}


def _to_the_end(stream: Any) -> Any:
    """Left alone, these take damage at the start of a later stream for the end of the file."""
    stream._buffer.raw._trailing_error = ()
    return stream


def check_expansion(name: object, stored: int, expanded: int) -> None:
    if expanded > max(FREE_BYTES, MAX_EXPANSION * stored):
        raise UserError(
            f"{name}: {stored:,} bytes expand to {expanded:,}, past the limit of {MAX_EXPANSION} times.",
            "If that is real data, save it without compression.",
        )


def decompressed(raw: io.BufferedReader, name: object) -> io.BufferedReader:
    """`raw` itself, unless it is compressed."""
    for magic, opener in _OPENERS.items():
        if re.match(magic, raw.peek(10)):
            return io.BufferedReader(_Expanding(raw, opener(raw), name), 1 << 16)
    return raw


def check_start(raw: io.BufferedReader, name: object) -> None:
    """Read as far as a file that expands without measure needs to show it, before any work is spent on it."""
    if (stream := decompressed(raw, name)) is not raw:
        while raw.tell() <= 2 * FREE_BYTES // MAX_EXPANSION and stream.read(1 << 16):
            pass


class _Expanding(io.RawIOBase):
    def __init__(self, raw: IO[bytes], stream: io.BufferedIOBase, name: object) -> None:
        self._raw, self._stream, self._name = raw, stream, name
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(
                f"{self._name}, by byte {self._raw.tell():,}: cut short or corrupt ({brief(error)}).",
                "Copy or download it again.",
            ) from None
        self._position += count
        check_expansion(self._name, self._raw.tell(), self._position)
        return count
