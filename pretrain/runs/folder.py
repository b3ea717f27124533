"""A run's folder: its lock, and the marker that says whether the run has finished."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from pretrain.checkpoints.history import CheckpointHistory
from pretrain.checkpoints.run_marker import RunMarker
from pretrain.checkpoints.state import RunState
from pretrain.distributed import Ranks
from pretrain.errors import UserError, redact
from pretrain.runs.files import CONFIG, LOG, MARKER
from pretrain.runs.mount_checks import check_output_mount, output_not_shared
from pretrain.storage.atomic import is_unfinished, remove_unfinished, write_json, writing
from pretrain.storage.locks import Lease, MountedFolder, take_lock
from pretrain.storage.visibility import appears, exists, list_names, refresh

_LOCK = ".lock"
_IGNORED = {_LOCK, Lease.NAME, "lost+found", ".DS_Store"}


def significant_names(folder: Path) -> list[str]:
    """What a folder holds, besides locks, unfinished files and the file system's own."""
    refresh(folder)
    with writing(folder):
        return [name for name in list_names(folder) if name not in _IGNORED and not is_unfinished(Path(name))]


class RunFolder:
    """The main rank owns it. The other ranks only write their files into the drafts of its checkpoints."""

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
        names = significant_names(self.path)
        self._refuse_foreign(names)
        if MARKER in names:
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
        """Mark the folder as that of a running job."""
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
        """The state at which `model/` was written, unless the run has continued since."""
        state = self._read_marker().finished if exists(self._marker) else None
        return state if state and self._has_model() else None

    def finished_model(self) -> Path:
        return self.model

    def mark_finished(self, state: RunState | None) -> None:
        write_json(self._marker, RunMarker(state).to_json())
        self._publish(with_model=state is not None)

    def _publish(self, with_model: bool) -> None:
        """A local folder has nothing to upload."""

    def _has_model(self) -> bool:
        return self.model.is_dir()

    def _refuse_foreign(self, names: list[str]) -> None:
        if MARKER not in names and (foreign := [name for name in names if name not in _IGNORED]):
            raise UserError(
                f"output: {self.location} holds {foreign[0]}, and is not a run's folder.",
                "Choose a new or empty folder.",
            )

    def _read_marker(self) -> RunMarker:
        with suppress(OSError):
            if marker := RunMarker.parse(self._marker.read_bytes(), self.path):
                return marker
        raise UserError(
            f"output: {self._marker} is unreadable, or another program's.",
            'Choose another folder. If it is a run, write {"format": 1, "program": "pretrain", "finished": null}.',
        )

    def _acquire(self) -> None:
        self._lock = take_lock(self.path / _LOCK)
        if not self._lock or self._lease.is_taken():
            raise self._in_use()
        self._lease.take()
        refresh(self.path)  # the last holder may have been another host

    def _in_use(self) -> UserError:
        return UserError(f"output: another run is using {self.location}.", "Stop it, or choose another folder.")
