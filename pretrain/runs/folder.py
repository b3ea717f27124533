"""A run's folder: who may write it, and what it says about the run."""

import json
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock

from pretrain.checkpoints.format import RunState
from pretrain.checkpoints.history import CheckpointHistory
from pretrain.distributed import Ranks
from pretrain.errors import UserError, redact, refuse_newer
from pretrain.runs.files import CONFIG, LOG, MARKER
from pretrain.runs.mount_checks import check_output_mount, output_not_shared
from pretrain.storage.atomic import is_unfinished, remove_unfinished, write_json, writing
from pretrain.storage.locks import Lease, MountedFolder, take_lock
from pretrain.storage.visibility import appears, exists, list_names, refresh

FORMAT = 1

_LOCK = ".lock"
HARMLESS = {_LOCK, Lease.NAME, "lost+found", ".DS_Store"}


class RunFolder:
    """The main rank owns it. The others only write their own files into the drafts of its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.location = str(path)
        self.model = path / "model"
        self.config = path / CONFIG
        self.log = path / LOG
        self._marker = path / MARKER
        self._lock: FileLock | None = None
        self._lease = Lease(MountedFolder(path))
        self.history = CheckpointHistory(path, self._lease.renew)

    @property
    def name(self) -> str:
        return Path(redact(self.location)).absolute().name

    def inspect(self) -> None:
        """Refuse a folder that holds something else, and lock one that holds a run. Creates nothing."""
        refresh(self.path)
        with writing(self.path):
            names = list_names(self.path)
        if MARKER not in names:
            self._refuse_foreign([name for name in names if not is_unfinished(Path(name))])
            return
        self._read_marker()
        self._acquire()

    def check_mount(self, ranks: Ranks) -> None:
        check_output_mount(self.path, ranks)

    def check_shared(self, ranks: Ranks) -> None:
        """Wait until every rank sees the folder as the main rank does."""
        expected = ranks.gather(self._marker.read_bytes() if ranks.is_main and exists(self._marker) else None)[0]
        with ranks.together():
            if expected and not ranks.is_main:
                refresh(self.path)
                if not appears(self.path, lambda: self._marker.read_bytes() == expected):
                    raise output_not_shared(self.location, ranks)

    def claim(self) -> None:
        """Mark the folder as that of a run under way."""
        if not self._lock:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            self._acquire()
            if exists(self._marker):
                raise self._in_use()
        remove_unfinished(self.path)
        self.mark_finished(None)

    def check_owner(self) -> None:
        self._lease.renew()

    def release(self) -> None:
        self._lease.release()
        if lock := self._lock:
            self._lock = None
            lock.release()

    def finished_state(self) -> RunState | None:
        """The state at which `model/` was written, if the run has not gone on since."""
        stored = self._read_marker()["finished"] if exists(self._marker) else None
        return RunState.from_json(stored) if stored and self._has_model() else None

    def finished_model(self) -> Path:
        return self.model

    def mark_finished(self, state: RunState | None) -> None:
        # The random word tells this folder from one of the same name on another host's disk.
        marker = {"format": FORMAT, "program": "pretrain", "written": uuid.uuid4().hex}
        write_json(self._marker, marker | {"finished": state and state.to_json()})
        self._publish(with_model=state is not None)

    def _publish(self, with_model: bool) -> None:
        """Nothing to do: the files are in their place."""

    def _has_model(self) -> bool:
        return self.model.is_dir()

    def _refuse_foreign(self, names: list[str]) -> None:
        if foreign := [name for name in names if name not in HARMLESS]:
            raise UserError(
                f"output: {self.location} holds {foreign[0]}, and is not a run's folder.",
                "Choose a new or empty folder.",
            )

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
        refuse_newer(self.path, marker["format"], FORMAT)
        return marker

    def _acquire(self) -> None:
        self._lock = take_lock(self.path / _LOCK)
        if not self._lock or self._lease.is_taken():
            raise self._in_use()
        self._lease.take()
        refresh(self.path)  # the last holder may have been another host

    def _in_use(self) -> UserError:
        return UserError(f"output: another run is using {self.location}.", "Stop it, or choose another folder.")
