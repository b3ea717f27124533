"""The public names. Each is imported on first use, so that `import pretrain` and `--help` load no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pretrain.config.experiment import Experiment as Experiment
    from pretrain.config.parsing import load_experiment as load_experiment
    from pretrain.errors import RunFailed as RunFailed
    from pretrain.errors import UserError as UserError
    from pretrain.library.conversion import convert as convert
    from pretrain.library.evaluation import evaluate as evaluate
    from pretrain.library.finetuning import finetune as finetune
    from pretrain.library.planning import plan as plan
    from pretrain.library.prediction import predict as predict
    from pretrain.library.scorecard import scorecard as scorecard
    from pretrain.library.training import train as train
    from pretrain.metrics.callback import Callback as Callback
    from pretrain.models.batch import Example as Example
    from pretrain.models.batch import Targets as Targets
    from pretrain.objectives.base import Objective as Objective
    from pretrain.preparation.corpus import Prepared as Prepared
    from pretrain.preparation.corpus import prepare as prepare
    from pretrain.training.state import Result as Result

HOMES = {
    "Callback": "metrics.callback",
    "Example": "models.batch",
    "Experiment": "config.experiment",
    "Objective": "objectives.base",
    "Prepared": "preparation.corpus",
    "Result": "training.state",
    "RunFailed": "errors",
    "Targets": "models.batch",
    "UserError": "errors",
    "convert": "library.conversion",
    "evaluate": "library.evaluation",
    "finetune": "library.finetuning",
    "load_experiment": "config.parsing",
    "plan": "library.planning",
    "predict": "library.prediction",
    "prepare": "preparation.corpus",
    "scorecard": "library.scorecard",
    "train": "library.training",
}


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'pretrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pretrain.{HOMES[name]}"), name)
