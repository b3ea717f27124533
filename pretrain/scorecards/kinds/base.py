"""What a kind of task provides: its keys in a suite, and for each model the trials that lead to a score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pretrain.config.config_file import settings_of
from pretrain.config.experiment import Experiment
from pretrain.data.file_patterns import find_files
from pretrain.data.store.manifests import identities
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.runs.trained_with import WITHOUT_EFFECT, as_stored, weights_digest
from pretrain.scorecards.models import Model, named_tokenizer, tokenizer_identity
from pretrain.scorecards.records import Metrics, Records
from pretrain.storage.cache import Cache
from pretrain.trials.trial import Trial

Split = Literal["validation", "test"]
FindRecords = Callable[[Any], Records]
"""Gives the records that belong to a description of all that decides the scores."""
NAMES_FILES = {"names_files": True}
"""The metadata of a key whose paths start from the suite's folder."""

_NAMES_OF_INPUTS = ("model.name", "data.train", "data.eval")


@dataclass(frozen=True, kw_only=True)
class Step(Trial):
    """A trial with its own work, whose metrics are recorded under `entry`. Its output is its own while it works."""

    entry: str
    work: Callable[[Trial], Metrics | None]
    fails_alone: bool = False
    """For a check: whether its error fails only this scoring, and not the command."""


@dataclass
class SuiteTask(ABC):
    """The keyword-only fields of a subclass are its keys in a suite."""

    name: str
    experiment: Experiment

    @abstractmethod
    def prepare(self, split: Split) -> None:
        """Check and complete what is the same for all models. For `validation`, no test file may be opened."""

    @abstractmethod
    def contents(self, split: Split) -> dict[str, Any]:
        """What identifies the files as they are now."""

    @abstractmethod
    def scoring(self, model: Model, split: Split, find_records: FindRecords, scratch: Path) -> "Scoring":
        """`scratch` is a folder for files that are not kept."""

    def identities_of(self, entries: list[str] | str, key: str) -> list[Any]:
        cache = Cache(self.experiment.data.cache)
        return identities(find_files(entries, key, cache.folder), cache) if entries else []


class Scoring(ABC):
    """One model on one task. All that it says follows from its records, so it needs no state to resume."""

    records: Records

    def __init__(self, task: SuiteTask, model: Model, split: Split) -> None:
        self.title, self.model, self.split = f"{task.name}, {model.name}", model, split
        self._read_inputs = lambda: (task.contents(split), _weights(model, task.experiment))
        self.contents, self._weights = self._read_inputs()

    @property
    @abstractmethod
    def metric(self) -> str:
        """Its name. Higher is better."""

    @abstractmethod
    def steps(self) -> list[Step]:
        """Those that can begin now. There are none once it has finished."""

    @abstractmethod
    def result(self) -> dict[str, Any]:
        """Its keys in scorecard.json, once it has finished."""

    def checks(self) -> list[Step]:
        """Work that finds a mistake before any long work."""
        return []

    def begin(self, step: Step) -> None:  # noqa: B027
        """On the main rank, before the step's work."""

    def wanted_runs(self) -> set[str]:
        """The names of those whose weights may still be needed."""
        return set()

    def has_same_inputs(self) -> bool:
        return self._read_inputs() == (self.contents, self._weights)


def _weights(model: Model, experiment: Experiment) -> str | None:
    return weights_digest(model.folder, Cache(experiment.data.cache)) if model.folder else None


def deciding_settings(experiment: Experiment) -> dict[str, Any]:
    """Those that affect a score, with the contents of the files that they name, apart from the model and the data.

    Defaults are left out, so that a key which a later release adds does not cost the finished trials.
    """
    defaults, cache = Experiment(), Cache(experiment.data.cache)
    defaults.objective.name = experiment.objective.name
    usual, ignored = settings_of(defaults), {*WITHOUT_EFFECT, *_NAMES_OF_INPUTS}
    settings = {key: value for key, value in settings_of(experiment).items() if value != usual[key]}
    settings = {key: value for key, value in settings.items() if not {key, key.partition(".")[0]} & ignored}
    settings["objective.name"] = experiment.objective.name
    if experiment.tokenizer.name:
        settings["tokenizer.name"] = tokenizer_identity(named_tokenizer(experiment.tokenizer, cache))
    if experiment.tokenizer.add_words:
        settings["tokenizer.add_words"] = weights_digest(experiment.tokenizer.add_words, cache)
    if experiment.deepspeed is not None:
        settings["deepspeed"] = DeepSpeedJson.read(experiment.deepspeed).entries
    if experiment.checkpoint.keep_best:
        settings["eval_every"] = experiment.eval_every
    return as_stored(settings)


def spread(by_seed: Mapping[int, float]) -> dict[str, Any]:
    scores = list(by_seed.values())
    std = float(np.std(scores, ddof=1)) if len(scores) > 1 else math.nan
    return {"mean": float(np.mean(scores)), "std": std, "seeds": {str(seed): by_seed[seed] for seed in by_seed}}
