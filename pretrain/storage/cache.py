"""Files that are made once and shared by every rank and run that asks for them."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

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

    def get(self, kind: str, key: Any, make: Callable[[Path], object]) -> Path:
        """The entry for `key`. If it is missing, one process calls `make` while the others wait."""
        name = digest(key)
        path = self.folder / kind / name[:2] / name
        if not path.exists():
            with writing(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(path.with_suffix(".lock")):
                    if not path.exists():
                        remove_unfinished(path.parent, name)
                        with atomic(path) as draft:
                            make(draft)
        return path

    def content_digest(self, path: Path) -> str:
        """A file's SHA-256, read again only if the file was touched. No edit can keep the change time."""
        status = path.stat()
        key = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        return self.get("digests", key, lambda draft: draft.write_text(file_digest(path))).read_text()
