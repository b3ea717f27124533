"""Keeping a second writer out, with file locks, which are released when their process ends, and with leases."""

import errno
import json
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from pretrain.errors import PretrainError, RunFailed, UserError
from pretrain.storage.atomic import atomic, host_tag, writing
from pretrain.storage.visibility import list_names

MOUNT_REMEDY = "Mount it with locks: NFS without nolock and local_lock, Lustre with flock."
RENEWAL_SECONDS = 5

_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}


def take_lock(path: Path, wait: bool = False) -> FileLock | None:
    """The lock, which the caller releases, or None if another process holds it."""
    # The fallback is a marker file, and no other host could detect that its owner was killed.
    lock = FileLock(path, fallback_to_soft=False, thread_local=False)
    with writing(path.parent):
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            return None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            remedy = f"{MOUNT_REMEDY} Or put output and data.cache elsewhere."
            raise UserError(f"The file system of {path.parent} has no file locks.", remedy) from error
    return lock


class Folder(Protocol):
    url: str
    is_locked: bool
    """Whether a lease's holder also has a lock, which ends with its process."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def remove(self, names: Iterable[str]) -> None: ...


class MountedFolder:
    is_locked = True

    def __init__(self, path: Path) -> None:
        self._path, self.url = path, str(path)

    def read(self, name: str) -> bytes | None:
        with writing(self._path), suppress(FileNotFoundError):
            if name in list_names(self._path):
                return (self._path / name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        with atomic(self._path / name) as draft:
            draft.write_bytes(content)

    def remove(self, names: Iterable[str]) -> None:
        with writing(self._path):
            for name in names:
                (self._path / name).unlink(missing_ok=True)


class Lease:
    """A file that the holder keeps renewing. A remote store has no locks, and some mounts lock within one host only."""

    NAME = ".lease"

    def __init__(self, folder: Folder) -> None:
        self._folder, self._holder = folder, uuid.uuid4().hex
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self.is_held = False

    def is_taken(self) -> bool:
        """Whether someone is renewing it. After a kill, finding out may take a few renewals' time."""
        first, deadline = self._folder.read(self.NAME), time.monotonic() + 3 * RENEWAL_SECONDS
        if first and self._folder.is_locked and host_tag().encode() in first:
            return False  # the caller got the lock, and any mount's locks hold within a host
        while first and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            if (now := self._folder.read(self.NAME)) != first:
                return now is not None
        return False

    def take(self) -> None:
        self._write()
        self.is_held = True
        self._thread.start()

    def renew(self) -> None:
        """A holder that stalled and was replaced finds out here, before it writes."""
        with self._renewing:
            if self._holder.encode() not in (self._folder.read(self.NAME) or b""):
                problem = f"Another run has taken over {self._folder.url}, or it was removed."
                raise RunFailed(problem, "This run has stopped writing to it.")
            self._write()

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            self._released.set()
            self._thread.join()
            with suppress(PretrainError):  # the run's own outcome matters more
                if self._holder.encode() in (self._folder.read(self.NAME) or b""):
                    self._folder.remove([self.NAME])

    def _write(self) -> None:
        record = {"holder": self._holder, "host": host_tag(), "time": time.time()}
        self._folder.write(self.NAME, json.dumps(record).encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(PretrainError, OSError):  # a lasting failure is reported by the next checkpoint
                self.renew()
