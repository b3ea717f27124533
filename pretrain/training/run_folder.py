"""A run's folder: who may write it, and what it says about the run."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pretrain.checkpoints.format import RunState
from pretrain.checkpoints.history import History
from pretrain.errors import UserError
from pretrain.storage.atomic import is_unfinished, remove_unfinished, write_json, writing

FORMAT = 1

_LOCK = ".lock"
_HARMLESS = {_LOCK, "lost+found", ".DS_Store"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.history = History(path)
        self.model = path / "model"
        self.config = path / "config.yaml"
        self.log = path / "train.log"
        self._marker = path / "run.json"
        # The system frees the lock when its holder dies.
        self._lock = FileLock(path / _LOCK, timeout=0)

    def inspect(self) -> None:
        """Refuse a folder that holds something else, and lock one that holds a run. Creates nothing."""
        if self._marker.exists():
            self._read_marker()
            self._acquire()
            return
        with writing(self.path):
            entries = sorted(self.path.iterdir()) if self.path.exists() else []
        if foreign := [entry for entry in entries if entry.name not in _HARMLESS and not is_unfinished(entry)]:
            raise UserError(
                f"output: {self.path} holds {foreign[0].name}, and is not a run's folder.",
                "Choose a new or empty folder.",
            )

    def claim(self) -> None:
        """Mark the folder as that of a run under way."""
        if not self._lock.is_locked:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            self._acquire()
            if self._marker.exists():
                raise self._in_use()
        remove_unfinished(self.path)
        remove_unfinished(self.history.folder)
        self.mark_finished(None)

    def release(self) -> None:
        self._lock.release(force=True)

    def finished_state(self) -> RunState | None:
        """The state at which `model/` was written, if the run has not gone on since."""
        stored = self._read_marker()["finished"] if self._marker.exists() else None
        return RunState.from_json(stored) if stored and self.model.is_dir() else None

    def mark_finished(self, state: RunState | None) -> None:
        write_json(self._marker, {"format": FORMAT, "program": "pretrain", "finished": state and state.to_json()})

    def _read_marker(self) -> dict[str, Any]:
        try:
            marker = json.loads(self._marker.read_bytes())
            is_ours = marker["program"] == "pretrain"
        except (OSError, ValueError, KeyError, TypeError):
            is_ours = False
        if not is_ours:
            raise UserError(
                f"output: {self._marker} is unreadable, or another program's.",
                'Choose another folder. If it is a run, write {"format": 1, "program": "pretrain", "finished": null}.',
            )
        if marker["format"] > FORMAT:
            raise UserError(f"{self.path} has format {marker['format']}, from a newer pretrain.", "Upgrade pretrain.")
        return marker

    def _acquire(self) -> None:
        with writing(self.path):
            try:
                self._lock.acquire()
            except Timeout:
                raise self._in_use() from None

    def _in_use(self) -> UserError:
        return UserError(f"output: another run is using {self.path}.", "Stop it, or choose another folder.")
