"""The checkpoints of one run: where a new one goes, which one to resume from, and which to remove."""

import logging
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pretrain.checkpoints.format import Checkpoint, DamagedCheckpoint
from pretrain.checkpoints.state import RunState
from pretrain.config.experiment import CheckpointConfig
from pretrain.distributed import Ranks
from pretrain.errors import RunFailed, UserError
from pretrain.storage.atomic import discard, publish, remove_unfinished, unfinished_name, writing
from pretrain.storage.visibility import appears, list_names

CHECKPOINTS = "checkpoints"

_CHECK_MOUNTS = "The earlier checkpoints are intact. Check each host's mount, then run the same command."

log = logging.getLogger(__name__)


class CheckpointHistory:
    """Checkpoints in a folder that all ranks share. Each rank writes its files, and the main rank does the rest."""

    def __init__(self, run_folder: Path, check_owner: Callable[[], None] = lambda: None) -> None:
        """`check_owner` is called on the main rank before it writes, and raises if the folder is another run's."""
        self._folder, self._check_owner = run_folder / CHECKPOINTS, check_owner
        self.location = str(self._folder)

    def name_of(self, step: int) -> str:
        return f"{self.location}/step-{step}"

    def steps(self) -> list[int]:
        """The newest first."""
        matches = (re.fullmatch(r"step-(0|[1-9][0-9]*)", name) for name in list_names(self._folder))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def open(self, step: int, ranks: Ranks) -> Checkpoint:
        return Checkpoint.open_verified(Path(self.name_of(step)), ranks)

    def newest_intact(self, ranks: Ranks) -> Checkpoint | None:
        with ranks.together():
            steps = self.steps() if ranks.is_main else []
        problems = []
        for step in ranks.gather(steps)[0]:
            try:
                checkpoint = self.open(step, ranks)
            except DamagedCheckpoint as error:
                problems.append(error.problem)
                continue
            for problem in problems:
                log.warning("%s Using step-%d instead.", problem, step)
            return checkpoint
        if problems:
            raise DamagedCheckpoint(
                "\n".join(problems[:3]),
                f"No checkpoint is intact. Restore one from a copy, or remove {self.location} to start again.",
            )
        return None

    @contextmanager
    def draft_for(self, step: int, ranks: Ranks) -> Iterator[Path]:
        """The folder in which this rank writes its files. All ranks call this."""
        name = self.name_of(step)
        draft = self._folder / ranks.gather(unfinished_name(Path(name)).name)[0]
        with ranks.together(), writing(name):
            if ranks.is_main:
                self._check_owner()
                draft.mkdir(parents=True)
        try:
            with ranks.together():
                if not appears(draft, draft.is_dir):
                    raise RunFailed(f"The folder for {name} is not visible on every host.", _CHECK_MOUNTS)
            yield draft
        except Exception:
            # On another host, the draft's name may still lead to the folder after the commit has renamed it.
            if ranks.is_main:
                shutil.rmtree(draft, ignore_errors=True)
            raise

    def deliver(self, file: Path, step: int) -> None:
        """Called with each finished file of the draft. In a shared folder, it can stay where it is."""

    def commit(self, draft: Path, step: int) -> None:
        written = Checkpoint(draft)
        if not appears(draft, lambda: not written.incomplete_file()):
            raise RunFailed(f"{self.name_of(step)} lacks {written.incomplete_file()}, or a part of it.", _CHECK_MOUNTS)
        self._check_owner()
        publish(draft, Path(self.name_of(step)))

    def clear_after(self, step: int) -> None:
        """Prepare to resume from a step. Any later checkpoint is damaged, and is renamed for inspection."""
        remove_unfinished(self._folder)
        for path in (Path(self.name_of(later)) for later in self.steps() if later > step):
            taken = len(list(self._folder.glob(f"damaged-{path.name}*")))
            with writing(path):
                path.rename(path.with_name(f"damaged-{path.name}" + (f"-{taken + 1}" if taken else "")))

    def prune(self, config: CheckpointConfig) -> None:
        """Remove old checkpoints. An incomplete one does not count towards those that are kept."""
        states: dict[int, RunState] = {}
        for step in self.steps():
            with suppress(UserError):  # an unreadable checkpoint is left alone
                states[step] = self._state(step)
        kept = {step for step, state in states.items() if state.is_permanent}
        kept.update(self._until_complete(states, config.keep))
        scored = sorted((state.eval_loss, step) for step, state in states.items() if state.eval_loss is not None)
        kept.update(self._until_complete([step for _, step in scored], int(config.keep_best)))
        for step in states.keys() - kept:
            self._remove(step)

    def _until_complete(self, steps: Iterable[int], count: int) -> Iterator[int]:
        """The first steps, as many as it takes to have `count` complete checkpoints."""
        for step in steps:
            if not count:
                return
            if file := self._incomplete_file(step):
                log.warning("%s lacks %s, or a part of it, so it replaces no other", self.name_of(step), file)
            else:
                count -= 1
            yield step

    def _incomplete_file(self, step: int) -> str | None:
        return Checkpoint(Path(self.name_of(step))).incomplete_file()

    def _state(self, step: int) -> RunState:
        return Checkpoint(Path(self.name_of(step))).state

    def _remove(self, step: int) -> None:
        discard(Path(self.name_of(step)))
