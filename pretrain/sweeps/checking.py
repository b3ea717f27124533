"""Checking every trial before the first one trains."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pretrain.build.job import check_experiment
from pretrain.build.settings import resolve
from pretrain.config.config_file import settings_of
from pretrain.config.phases import phases_of
from pretrain.distributed import Ranks
from pretrain.errors import UserError, naming_errors, redact
from pretrain.runs.settings import with_absolute_paths
from pretrain.sweeps.comparing import Validation
from pretrain.sweeps.folder import Settings
from pretrain.sweeps.grid import Point
from pretrain.training.run import check_run
from pretrain.training.state import Result
from pretrain.trials.trial import Trial


@dataclass(frozen=True)
class Checked:
    validation: Validation
    result: Result | None
    """If the trial has finished already."""


def checked_settings(points: Sequence[Point], ranks: Ranks) -> list[Settings]:
    """Those of each trial, with the defaults filled in. It reads no data, and touches no device."""
    found: dict[str, Point] = {}
    for point in points:
        with naming_errors(point.name):
            text = redact(json.dumps(_settings(point, ranks), sort_keys=True, default=str))
        if (other := found.setdefault(text, point)) is not point:
            raise UserError(
                f"--vary: the trials {other.name} and {point.name} would be the same run.",
                "Remove a value. A key that every phase sets for itself is varied as phases.NAME.KEY.",
            )
    return list(map(json.loads, found))


def _settings(point: Point, ranks: Ranks) -> Settings:
    phases = phases_of(check_experiment(point.experiment))
    if not phases[-1].experiment.eval_every:
        raise UserError("eval_every is 0, so there would be no validation loss to rank by.", "Raise it.")
    settings: Settings = {"the phases": [phase.name for phase in phases]}
    for phase in phases:
        with phase.naming_errors():
            own = with_absolute_paths(settings_of(resolve(phase.experiment, ranks, torch.float32).experiment))
        del own["output"], own["time_limit"]
        settings |= {f"{phase.name or ''} {key}".strip(): value for key, value in own.items()}
    return settings


def check_trial(trial: Trial) -> Checked:
    """It sets the run up without training it, which also tokenizes its data into the cache."""
    with naming_errors(trial.name):
        run, result = check_run(trial.experiment)
        if not run.data.eval_sets:
            raise UserError("There is no validation text to rank it by.", "Set data.eval, or data.holdout above 0.")
    return Checked(Validation.of(run.experiment, run.inputs, run.data), result)
