"""How a rank reports to its host's agent: its process id, messages and exit status, which DeepSpeed's launcher hides.

Reports are files of JSON in the agent's folder. Without an agent, nothing is written.
"""

import ctypes
import faulthandler
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from pretrain.errors import PretrainError, RunFailed

FOLDER_VARIABLE = "PRETRAIN_AGENT_FOLDER"

_PR_SET_PDEATHSIG = 1


class LostContact(RunFailed):
    """This rank only failed because another rank did."""


class RankUnresponsive(RunFailed):
    """The watchdog gave up on a rank, which the message names."""


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def is_supervised() -> bool:
    return FOLDER_VARIABLE in os.environ and "RANK" in os.environ


def report_start() -> None:
    if is_supervised():
        die_with_parent()
        faulthandler.enable()
        report("pid", os.getpid())


def report_exit(status: int, error: PretrainError | None = None) -> None:
    report("exit", {"status": status, "error_type": type(error).__name__, "error": str(error or "")})


def report(kind: str, value: Any) -> None:
    if is_supervised():
        with Path(os.environ[FOLDER_VARIABLE], f"{os.environ['RANK']}.{kind}").open("a") as file:
            file.write(json.dumps(value) + "\n")


def first_report(folder: Path, rank: int, kind: str) -> Any:
    """None until the rank has written a complete one."""
    path = folder / f"{rank}.{kind}"
    line, is_complete, _ = (path.read_text() if path.exists() else "").partition("\n")
    return json.loads(line) if is_complete else None
