"""Files that are made once and shared by every rank and run that asks for them."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pretrain.storage.atomic import atomic, remove_unfinished, writing


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Cache:
    def __init__(self, folder: str | Path | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pretrain"
        self.folder = Path(folder).expanduser() if folder else default

    def path(self, kind: str, key: Any) -> Path:
        name = digest(key)
        return self.folder / kind / name[:2] / name

    def get(self, kind: str, key: Any, make: Callable[[Path], object]) -> Path:
        """The entry for `key`. If it is missing, one process calls `make` while the others wait, however long."""
        return self._make(self.path(kind, key), make, timeout=-1)

    def offer(self, kind: str, key: Any, make: Callable[[Path], object]) -> None:
        """Make the entry, unless it exists or another process is at it."""
        with suppress(_Busy):
            self._make(self.path(kind, key), make, timeout=0)

    def content_digest(self, path: Path) -> str:
        """A file's SHA-256, read again only if the file was touched. No edit can keep the change time."""
        return self.get("digests", _status(path), lambda draft: draft.write_text(file_digest(path))).read_text()

    def knows_content(self, path: Path) -> bool:
        return self.path("digests", _status(path)).exists()

    def _make(self, path: Path, make: Callable[[Path], object], timeout: float) -> Path:
        if not path.exists():
            with writing(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    held = FileLock(path.with_suffix(".lock")).acquire(timeout)
                except Timeout:
                    raise _Busy from None
                with held:
                    if not path.exists():
                        remove_unfinished(path.parent, path.name)
                        with atomic(path) as draft:
                            make(draft)
        return path


class _Busy(Exception):
    """Not an OSError, as the lock's own is, which would be told as a failure to write."""


def _status(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
