"""Seeing what another host has changed.

An NFS client caches each lookup of a name, even a failed one, for up to a minute. Listing a folder makes it look
up the folder's names again, and opening a file refreshes that file's size and times.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# A little longer than NFS's default of acdirmax, for a client that a listing does not refresh.
_SECONDS_TO_APPEAR = 70
_POLL_SECONDS = 0.5


def current_status(path: Path) -> os.stat_result:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def exists(path: Path) -> bool:
    """A name counts as missing only when its folder does not list it."""
    try:
        current_status(path)
        return True
    except FileNotFoundError:
        path = path.absolute()
        with suppress(OSError):  # listing the folder may be forbidden
            _wait(lambda: path.name not in list_names(path.parent) or os.path.lexists(path))
    except OSError:
        pass
    return os.path.exists(path)  # noqa: PTH110


def existing_parent(path: Path) -> Path:
    """The path itself, if it exists."""
    return next(filter(exists, (path.absolute(), *path.absolute().parents)))


def list_names(folder: Path) -> list[str]:
    """Sorted, and empty if there is no such folder."""
    with suppress(FileNotFoundError):
        if exists(folder):
            return sorted(os.listdir(folder))  # noqa: PTH208
    return []


def refresh(folder: Path) -> None:
    """Forget what is cached about a folder's names, and about its parents."""
    for step in (*reversed(folder.absolute().parents), folder):
        with suppress(OSError):
            list(step.iterdir())


def appears(folder: Path, is_visible: Callable[[], bool]) -> bool:
    """Wait for a change in a folder that another host has reported. False if it never becomes visible here."""

    def look(afresh: bool = True) -> bool:
        if afresh:
            refresh(folder)
        with suppress(OSError):
            return is_visible()
        return False

    return look(afresh=False) or _wait(look)


def _wait(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
