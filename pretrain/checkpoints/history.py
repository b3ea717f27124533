"""The checkpoints of one run: finding the one to go on from, and removing old ones."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from pretrain.checkpoints.format import MANIFEST, Checkpoint, DamagedCheckpoint, RunState
from pretrain.config import CheckpointConfig
from pretrain.distributed import Ranks
from pretrain.errors import UserError
from pretrain.storage.atomic import discard, writing

CHECKPOINTS = "checkpoints"

log = logging.getLogger(__name__)


class History:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / CHECKPOINTS

    def path_for(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """The newest first."""
        matches = (re.fullmatch(r"step-(0|[1-9][0-9]*)", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def newest_intact(self, ranks: Ranks) -> Checkpoint | None:
        steps = ranks.gather(self.steps())[0]
        problems = []
        for step in steps:
            try:
                checkpoint = Checkpoint.open_verified(self.path_for(step), ranks)
            except DamagedCheckpoint as error:
                problems.append(error.problem)
                continue
            for problem in problems:
                log.warning("%s Using %s instead.", problem, checkpoint.path.name)
            return checkpoint
        if problems:
            raise UserError(
                "\n".join(problems[:3]),
                f"No checkpoint is whole. Restore one from a copy, or remove {self.folder} to start again.",
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Damaged checkpoints are kept for a post-mortem, out of the way of those that will replace them."""
        for path in (self.path_for(later) for later in self.steps() if later > step):
            taken = len(list(self.folder.glob(f"damaged-{path.name}*")))
            with writing(path):
                path.rename(path.with_name(f"damaged-{path.name}" + (f"-{taken + 1}" if taken else "")))

    def prune(self, config: CheckpointConfig) -> None:
        states: dict[int, RunState] = {}
        for step in self.steps():
            with suppress(UserError):  # what cannot be read is not ours to judge
                states[step] = Checkpoint(self.path_for(step)).state
        kept = {*list(states)[: config.keep], *(step for step, state in states.items() if state.is_permanent)}
        scored = [(state.eval_loss, step) for step, state in states.items() if state.eval_loss is not None]
        if config.keep_best and scored:
            kept.add(min(scored)[1])
        for step in states.keys() - kept:
            discard(self.path_for(step))


def is_checkpoint_or_run(name: str) -> bool:
    path = Path(name).expanduser()
    return (path / MANIFEST).is_file() or (path / CHECKPOINTS).is_dir() or path.parent.name == CHECKPOINTS


def open_named(name: str, key: str, ranks: Ranks) -> Checkpoint:
    """The checkpoint at a path, or the newest of the run there."""
    path = Path(name).expanduser()
    if (path / MANIFEST).is_file():
        return Checkpoint.open_verified(path, ranks)
    if checkpoint := History(path).newest_intact(ranks):
        return checkpoint
    siblings = [f"step-{step}" for step in History(path.parent.parent).steps()]
    remedy = f"That run has {', '.join(siblings)}." if siblings else "Name a run, or its checkpoints/step-N."
    raise UserError(f"{key}: {name} is not a checkpoint.", remedy)
