"""Fine-tuning: an ordinary run for each seed, their metrics side by side, and the best one's model."""

import dataclasses
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.build.job import check_experiment
from pretrain.checkpoints.locating import has_same_export
from pretrain.config.experiment import Experiment
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.errors import UserError
from pretrain.finetuning.defaults import fill_defaults
from pretrain.finetuning.folder import claim, recorded_values
from pretrain.finetuning.task_detection import TASKS, find_task
from pretrain.objectives import find_objective
from pretrain.objectives.task import Task
from pretrain.runs.files import METRICS
from pretrain.runs.folder import RunFolder
from pretrain.runs.lock import OutputLock
from pretrain.runs.trained_with import weights_digest
from pretrain.runs.unset_keys import with_recorded_values
from pretrain.storage.cache import Cache
from pretrain.storage.exports import copy_export, exporting
from pretrain.storage.run_layout import FINETUNING, MODEL
from pretrain.storage.text import read_text
from pretrain.storage.visibility import refresh
from pretrain.trials.driver import Driver, driving, joined, train_trial
from pretrain.trials.folder import local_folder, locked
from pretrain.trials.trial import Trial


def finetune(
    experiment: Experiment, seeds: int, finds_objective: bool = False, workers: int | None = 0
) -> dict[str, Any] | None:
    """None if a run was stopped early: the same call then resumes it. Every rank calls this.

    With `finds_objective`, the labels in `data.train` decide `objective.name`. `workers` is as for `driving`.
    """
    experiment = check_experiment(experiment)
    with driving([experiment], workers) as driver, opened(experiment, seeds, finds_objective, driver) as tuning:
        outcomes = driver.each(train_trial, tuning.trials)
        return driver.on_main_rank(tuning.conclude) if all(outcome.value for outcome in outcomes) else None


@dataclasses.dataclass(frozen=True)
class FineTuning:
    """Several may be open at once, so that one driver trains the trials of all."""

    output: Path
    task: type[Task]
    trials: list[Trial]
    lock: OutputLock

    def conclude(self) -> dict[str, Any]:
        """On the main rank, once all trials have finished: copy the best one's model, and give their metrics."""
        shared, output = self.trials[0].experiment, self.output
        by_seed = {trial.experiment.seed: exported_metrics(output / trial.name) for trial in self.trials}
        best = max(by_seed, key=lambda seed: np.nan_to_num(self.task.score(by_seed[seed]), nan=-math.inf))
        self.lock.renew()
        _copy_model(output / f"seed-{best}" / MODEL, output / MODEL, Cache(shared.data.cache))
        columns = {name: [metrics[name] for metrics in by_seed.values()] for name in by_seed[best]}
        return {
            "objective": shared.objective.name,
            "seeds": by_seed,
            "mean": {name: float(np.mean(values)) for name, values in columns.items()},
            "std": {name: float(np.std(row, ddof=1)) if len(row) > 1 else math.nan for name, row in columns.items()},
            "best_seed": best,
            "model": str(output / MODEL),
        }


@contextmanager
def opened(experiment: Experiment, seeds: int, finds_objective: bool, driver: Driver) -> Iterator[FineTuning]:
    """Check the fine-tuning, record it in its folder, and lock that. `experiment` comes from `check_experiment`."""
    if experiment.start.checkpoint:
        raise UserError("start.checkpoint is set, but fine-tuning starts from MODEL.", "Name the checkpoint there.")
    if experiment.phases:
        raise UserError("phases is set, but a fine-tuning has only one.", "Unset it with `--phases null`.")
    output, ranks = local_folder(experiment.output, "runs/intents"), driver.ranks
    if not experiment.eval_every or not (experiment.data.eval or experiment.data.holdout):
        raise UserError("Nothing would be scored.", "Keep eval_every above 0, and set data.eval or data.holdout.")
    with ExitStack() as stack:
        with joined(experiment):
            begun = driver.on_main_rank(lambda: recorded_values(output)).get("objective.name")
            with ranks.together():
                if finds_objective:
                    experiment.objective.name = begun or find_task(experiment.data)
                task = task_of(experiment.objective.name)
            lock = stack.enter_context(locked(output, ranks, FINETUNING, "a fine-tuning"))
            experiment = _claim(output, experiment, driver)
        trials = [
            Trial(f"seed-{seed}", dataclasses.replace(experiment, seed=seed, output=str(output / f"seed-{seed}")), True)
            for seed in range(experiment.seed, experiment.seed + seeds)
        ]
        yield FineTuning(output, task, trials, lock)


def task_of(name: str) -> type[Task]:
    task = find_objective(name)
    if not issubclass(task, Task) or len(task.terms) > 1:
        raise UserError(f"objective.name is {name}.", f"Use {TASKS}.")
    return task


def _claim(output: Path, experiment: Experiment, driver: Driver) -> Experiment:
    """The experiment that the seeds share. A new seed gets the values that the earlier ones had."""
    recorded, ranks = driver.on_main_rank(lambda: recorded_values(output)), driver.ranks
    with ranks.together():
        experiment = with_recorded_values(experiment, recorded)
        json_file = DeepSpeedJson.read(experiment.deepspeed or {})
        fill_defaults(experiment, json_file)
        name = str(experiment.model.name)
        model = claim(output, experiment, json_file) if ranks.is_main else name
    model = ranks.gather(None if model == name else model)[0] or name  # a name may differ between hosts
    refresh(Path(model))  # it may have just been written on another host
    return dataclasses.replace(experiment, model=dataclasses.replace(experiment.model, name=model))


def _copy_model(source: Path, destination: Path, cache: Cache) -> None:
    """A copy that has these weights already stays as it is, with whatever the user did to it."""
    there = weights_digest(destination, cache)

    def has_these_weights(model: Path) -> bool:
        return has_same_export(model, destination) or there == weights_digest(model, cache)

    if there and has_these_weights(source):
        return
    if there and not any(map(has_these_weights, destination.parent.glob(f"seed-*/{MODEL}"))):
        raise UserError(
            f"output: no seed is left that has the weights of {destination}, so they are not replaced.",
            f"The new model is in {source}. To have it there, move the old one away and repeat the command.",
        )
    with exporting(destination) as draft:
        copy_export(source, draft)


def exported_metrics(run: Path) -> dict[str, float]:
    step = RunFolder(run).marker().exported_step
    lines = map(json.loads, read_text(run / METRICS).splitlines())
    for line in (line for line in lines if line.get("step") == step and "eval_loss" in line):
        metrics = {key.removeprefix("eval_"): value for key, value in line.items() if key.startswith("eval_")}
        return {name: math.nan if value is None else value for name, value in metrics.items()}
    raise UserError(f"{run} has no validation records to score.", "Choose another output, and set data.eval.")
