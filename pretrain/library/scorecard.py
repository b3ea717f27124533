"""`pretrain.scorecard`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pretrain.config.experiment import Experiment
from pretrain.config.layers import set_key
from pretrain.config.limits import MOST_RANKS_PER_HOST, MOST_SEEDS
from pretrain.errors import UserError
from pretrain.library.arguments import check_whole_number
from pretrain.scorecards import run
from pretrain.scorecards.kinds.base import Split
from pretrain.scorecards.suite import read_suite

_Name = str | os.PathLike[str]


def scorecard(
    models: _Name | Sequence[_Name],
    suite: _Name,
    output: _Name,
    *,
    split: Split = "test",
    seeds: int | None = None,
    checkpoints: bool = False,
    baseline: bool = True,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = 0,
) -> dict[str, Any]:
    """What `pretrain scorecard --json` prints. A result whose `state` is not "finished" is resumed by the same call.

    `settings` has experiment keys, such as `{"data.cache": "cache"}`, which win over those of the suite.
    """
    names = list(models) if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise UserError("scorecard takes the names of models.", "Name runs, checkpoints, folders or hub ids.")
    if split not in ("validation", "test"):
        raise UserError(f"split is {split!r}.", "Give validation or test.")
    if seeds is not None:
        check_whole_number("seeds", seeds, least=1, most=MOST_SEEDS)
    if workers is not None:
        check_whole_number("workers", workers, least=0, most=MOST_RANKS_PER_HOST)

    def override(experiment: Experiment) -> None:
        for key, value in (settings or {}).items():
            set_key(experiment, key, value)

    tasks = read_suite(Path(suite).expanduser(), override, seeds)
    request = run.Request([os.fspath(name) for name in names], tasks, split, checkpoints, baseline)
    return run.scorecard(request, os.fspath(output), workers)
