"""The arguments that `evaluate` and `finetune` share."""

from typing import Any

from pretrain.config.experiment import AUTO, Experiment
from pretrain.config.layers import set_key
from pretrain.config.limits import too_large
from pretrain.errors import UserError
from pretrain.library.objects import with_objects
from pretrain.models.given import GivenModel


def for_model(
    model: Any, experiment: Experiment | None, train_data: Any, eval_data: Any, tokenizer: Any
) -> tuple[Experiment, GivenModel | None]:
    if model is None or isinstance(model, Experiment):
        raise UserError("No model is named.", "Pass the model first, such as result.output, and then the experiment.")
    experiment = Experiment() if experiment is None else experiment
    return with_objects(experiment, train_data, eval_data, model, tokenizer, trains=False)


def name_objective(experiment: Experiment, objective: str | None) -> bool:
    """Returns whether it is still to be detected. An experiment's objective is, if it has the default's name."""
    if objective:
        set_key(experiment, "objective.name", objective)
    name = experiment.objective.name
    return name == AUTO or (not objective and name == Experiment().objective.name)


def check_whole_number(name: str, value: Any, least: int, most: int | None = None) -> None:
    if not isinstance(value, int) or value < least:
        raise UserError(f"{name} is {value!r}.", f"Give a whole number from {least}.")
    if most and value > most:
        raise too_large(name, value, most)
