"""A run is scored with its own data and objective, unless the caller sets others."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pretrain.build.earlier_run import state_behind
from pretrain.checkpoints.locating import run_of
from pretrain.config.config_file import KEYS, config_text, for_objective, read_config, settings_of
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import experiment_from_text
from pretrain.config.phases import phases_of
from pretrain.data.cleaning.references import may_run_code
from pretrain.errors import UserError
from pretrain.runs.files import CONFIG
from pretrain.storage.text import read_text

_INHERITED = ("data.", "objective.", "teacher.", "tokenizer.target")


def inherit_from_run(
    experiment: Experiment,
    finds_objective: bool,
    layered: Callable[[dict[str, Any]], Experiment],
    reads_train: bool = True,
) -> bool:
    """Changes the experiment, and returns False if `model.name` is of no run.

    `layered` gets the run's settings by dotted key, and puts the caller's over them.
    """
    folder = run_of(str(experiment.model.name))
    if not folder or not (config := folder / CONFIG).is_file():
        return False
    stored = read_config(read_text(config), config)
    if unknown := [key for key in stored if key not in KEYS]:
        raise UserError(f"{config}: {unknown[0]} is not a setting.", "Fix or remove that line.")
    state = state_behind(str(experiment.model.name)) if stored.get("phases") else None
    phase = state.phase.name if state and state.phase else None
    if stored.get("phases"):
        stored = settings_of(_in_phase(experiment_from_text(config_text(stored)), phase))
    trained = stored["objective.name"] = str(stored.get("objective.name") or "mlm")
    if finds_objective and ("." in trained or ":" in trained):
        raise UserError(
            f"{config} names the objective {trained}, which is code to import.",
            f"If you trust it, add `--objective.name {trained}`.",
        )
    stored = for_objective(stored, trained if finds_objective else experiment.objective.name)
    if not finds_objective and experiment.objective.name != trained:
        stored = {key: value for key, value in stored.items() if not key.startswith("teacher.")}
    combined = layered({key: value for key, value in stored.items() if key.startswith(_INHERITED)})
    if combined.phases:  # the caller has named the run's experiment file
        combined = _in_phase(combined, phase)
        experiment.phases, experiment.model.overrides = [], combined.model.overrides
    if reads_train and not combined.data.eval and combined.data.filters != experiment.data.filters:
        _refuse_code(combined.data.filters, config)
    experiment.data, experiment.objective = combined.data, combined.objective
    experiment.teacher, experiment.tokenizer.target = combined.teacher, combined.tokenizer.target
    return True


def _in_phase(experiment: Experiment, name: str | None) -> Experiment:
    """A checkpoint that names no phase is of the first: the others were added later."""
    phases = phases_of(experiment)
    return next((phase for phase in phases if phase.name == name), phases[0]).experiment


def _refuse_code(filters: list[Any], config: Path) -> None:
    if may_run_code(filters):
        raise UserError(
            f"{config} has data.filters that may name code to import, and the validation split follows from them.",
            f"If you trust them, add `--data.filters {shlex.quote(json.dumps(filters))}`. Or set --data.eval.",
        )
