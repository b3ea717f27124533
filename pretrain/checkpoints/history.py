"""The checkpoints of one run: where a new one goes, which one to go on from, and which to remove."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from pretrain.checkpoints.format import Checkpoint, DamagedCheckpoint, RunState
from pretrain.config import CheckpointConfig
from pretrain.distributed import Ranks
from pretrain.errors import UserError
from pretrain.storage.atomic import discard, publish, remove_unfinished, unfinished_name, writing

CHECKPOINTS = "checkpoints"

log = logging.getLogger(__name__)


class History:
    """In a folder that all ranks share."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / CHECKPOINTS
        self.location = str(self._folder)

    def name_of(self, step: int) -> str:
        return f"{self.location}/step-{step}"

    def steps(self) -> list[int]:
        """The newest first."""
        matches = (re.fullmatch(r"step-(0|[1-9][0-9]*)", path.name) for path in self._folder.glob("step-*"))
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
                f"No checkpoint is whole. Restore one from a copy, or remove {self.location} to start again.",
            )
        return None

    def draft_for(self, step: int, ranks: Ranks) -> Path:
        """The folder in which this rank writes its files. All ranks call this."""
        return self._folder / ranks.gather(unfinished_name(Path(self.name_of(step))).name)[0]

    def deliver(self, file: Path, step: int) -> None:
        """Take a finished file of the draft."""

    def commit(self, draft: Path, step: int) -> None:
        publish(draft, Path(self.name_of(step)))

    def clear_after(self, step: int) -> None:
        """Make way for a run that goes on from a step. Later checkpoints are damaged, and kept for a post-mortem."""
        remove_unfinished(self._folder)
        for path in (Path(self.name_of(later)) for later in self.steps() if later > step):
            taken = len(list(self._folder.glob(f"damaged-{path.name}*")))
            with writing(path):
                path.rename(path.with_name(f"damaged-{path.name}" + (f"-{taken + 1}" if taken else "")))

    def prune(self, config: CheckpointConfig) -> None:
        states: dict[int, RunState] = {}
        for step in self.steps():
            with suppress(UserError):  # what cannot be read is not ours to judge
                states[step] = self._state(step)
        kept = {*list(states)[: config.keep], *(step for step, state in states.items() if state.is_permanent)}
        scored = [(state.eval_loss, step) for step, state in states.items() if state.eval_loss is not None]
        if config.keep_best and scored:
            kept.add(min(scored)[1])
        for step in states.keys() - kept:
            self._remove(step)

    def _state(self, step: int) -> RunState:
        return Checkpoint(Path(self.name_of(step))).state

    def _remove(self, step: int) -> None:
        discard(Path(self.name_of(step)))
