"""How a rank tells its host's agent who it is and how it ended, which DeepSpeed's launcher does not."""

import ctypes
import faulthandler
import os
import signal
import sys
from pathlib import Path

FOLDER_VARIABLE = "PRETRAIN_AGENT_FOLDER"

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def is_supervised() -> bool:
    return FOLDER_VARIABLE in os.environ and "RANK" in os.environ


def note_start() -> None:
    if is_supervised():
        die_with_parent()
        faulthandler.enable()
        _write("pid", os.getpid())


def note_end(status: int) -> None:
    if is_supervised():
        _write("status", status)


def read_note(folder: Path, kind: str, rank: int) -> int | None:
    path = folder / f"{rank}.{kind}"
    return int(text) if path.exists() and (text := path.read_text()) else None


def _write(kind: str, value: int) -> None:
    Path(os.environ[FOLDER_VARIABLE], f"{os.environ['RANK']}.{kind}").write_text(str(value))
