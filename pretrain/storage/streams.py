"""A readable binary file whose bytes come from an iterator."""

import io
from collections.abc import Iterable
from typing import Any


class ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._unread, self._position = filter(None, chunks), b"", 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        chunk = self._unread or next(self._chunks, b"")
        count = min(len(buffer), len(chunk))
        buffer[:count], self._unread = chunk[:count], chunk[count:]
        self._position += count
        return count
