"""Running a command with a deadline, at which the command and all its child processes are ended."""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_SECONDS_TO_WRAP_UP = 20


@dataclass(frozen=True)
class Ended:
    status: int | None
    """None if the time ran out."""
    stdout: str
    stderr: str

    @property
    def cause(self) -> str:
        how = "ran out of time" if self.status is None else f"ended with status {self.status}"
        return f"{how}\n{self.stdout[-2000:]}{self.stderr[-2000:]}".strip()


def run_python(arguments: Sequence[str], deadline: float, variables: Mapping[str, str], cwd: Path) -> Ended:
    """`deadline` is a reading of `time.monotonic`."""
    if time.monotonic() >= deadline:
        return Ended(None, "", "")
    # The output goes to files, because a pipe stays open for as long as any grandchild lives.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        command, status = [sys.executable, *arguments], None
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=variables, cwd=cwd
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(deadline - time.monotonic())
        finally:
            if status is None:
                _end(process)
        stdout.seek(0)
        stderr.seek(0)
        return Ended(status, stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace"))


def _end(process: subprocess.Popen) -> None:
    """Send SIGINT before killing, so that pytest and the doctor still write the results that they have."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_WRAP_UP)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    process.wait()
