"""`pretrain.plan`."""

from collections.abc import Collection
from datetime import timedelta
from pathlib import Path
from typing import Any

from pretrain.config.config_file import KEYS
from pretrain.config.durations import Duration
from pretrain.config.experiment import Experiment
from pretrain.config.limits import MOST_RANKS
from pretrain.errors import UserError, look_up
from pretrain.library.arguments import check_whole_number
from pretrain.library.objects import with_objects
from pretrain.metrics.formatting import duration
from pretrain.planning import costs
from pretrain.planning.budget import experiment_file, fitting
from pretrain.planning.devices import ASSUMED_MFU, GPUS

_LONGEST_BUDGET = timedelta(days=366)


def plan(
    experiment: Experiment,
    *,
    train_data: Any = None,
    eval_data: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    gpus: int | None = None,
    gpu: str | None = None,
    peak_share: float = ASSUMED_MFU,
    budget: str | timedelta | None = None,
    write: str | Path | None = None,
    keep: Collection[str] = (),
) -> dict[str, Any]:
    """What `train` would cost with the same arguments, as `pretrain plan --json` prints it.

    With a `budget`, such as "8 hours", it is the plan of a proposed `experiment`, which goes into the file `write`.
    The keys in `keep` count as the caller's choice even if they have their default.
    """
    if gpus is not None:
        check_whole_number("--gpus", gpus, 1, MOST_RANKS)
    if not 0 < peak_share <= 1:
        raise UserError(f"--peak_share is {peak_share}.", "It must be above 0 and at most 1.")
    if gpu is not None:
        look_up(dict.fromkeys([*GPUS, "cpu"]), gpu := gpu.lower(), "--gpu")
    seconds, file = None if budget is None else _seconds(budget), None if write is None else Path(write).expanduser()
    if (file or keep) and not seconds:
        raise UserError(f"{'--write' if file else 'keep'} has no effect without --budget.", "Give a budget.")
    if file:
        experiment_file.check_writable(file)
    for key in keep:
        look_up(dict.fromkeys(KEYS), key, "keep")
    experiment, given = with_objects(experiment, train_data, eval_data, model, tokenizer)
    if seconds:
        estimates = _with_experiment(*fitting.plan(experiment, seconds, gpus, gpu, peak_share, keep, given), file)
    else:
        estimates = costs.plan(experiment, gpus, gpu, peak_share)
    if given:
        note = f"The model is taken to be a stock {given.stock_class.__name__} in which every parameter is trained."
        note += " The experiment does not hold it, so pass it to `train` again." * bool(seconds)
        estimates |= {"model": given.name, "assumptions": [*estimates["assumptions"], note]}
    return estimates


def _with_experiment(proposed: Experiment, estimates: dict[str, Any], file: Path | None) -> dict[str, Any]:
    """The proposal joins its plan, and goes into `file`."""
    tree, notes = experiment_file.as_tree(proposed)
    budget = estimates["budget"] | {"basis": [*estimates["budget"]["basis"], *notes], "file": file and str(file)}
    if file:
        time, hardware = duration(budget["seconds"]), f"{estimates['ranks']} x {estimates['device']}"
        experiment_file.write_file(file, tree, f"Proposed by `pretrain plan` for {time} on {hardware}.")
    return estimates | {"experiment": tree, "budget": budget}


def _seconds(budget: str | timedelta) -> float:
    seconds = (
        budget.total_seconds() if isinstance(budget, timedelta) else Duration.parse(budget, "--budget", True).amount
    )
    if not 0 < seconds <= _LONGEST_BUDGET.total_seconds():
        raise UserError(f"--budget is {budget}.", "Give a time above 0 and up to a year, such as '8 hours'.")
    return seconds
