"""The learning rate of an experiment that sets none. `docs/models.md` has the measurements."""

from pretrain.config.experiment import Experiment
from pretrain.models.presets import PRESETS

UNTRAINED = ".untrained"
"""Ends the `model.name` of a model from Python that was not loaded from anywhere."""

_FOR_RANDOM_WEIGHTS = 5e-4
FOR_TRAINED_WEIGHTS = 5e-5
# The others move each weight by about the learning rate. These move it by that times its size, or its gradient.
_SMALLER_STEPS = ("lamb", "sgd")


def default_learning_rate(experiment: Experiment) -> float:
    name, start = experiment.model.name, experiment.start
    is_trained = bool(name) and name not in PRESETS and not str(name).endswith((".json", UNTRAINED))
    is_trained |= bool(start.checkpoint) and start.restore != "everything"  # a branch goes on as its run did
    must_relearn = bool(experiment.compress.width or experiment.model.layers)
    if is_trained and not must_relearn and experiment.optimizer.name not in _SMALLER_STEPS:
        return FOR_TRAINED_WEIGHTS
    return _FOR_RANDOM_WEIGHTS
