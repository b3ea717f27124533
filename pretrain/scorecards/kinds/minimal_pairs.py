"""Minimal pairs, which need no training. The first pairs of each set are for validation, and the rest are the test."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pretrain.build.minimal_pairs import MinimalPair, read_pairs
from pretrain.errors import UserError
from pretrain.evaluation.minimal_pairs import Scoring as PairScoring
from pretrain.evaluation.standalone import check_scores_pairs, evaluate_pairs
from pretrain.scorecards.kinds.base import NAMES_FILES, FindRecords, Scoring, Split, Step, SuiteTask
from pretrain.scorecards.kinds.zero_shot import ZeroShotScoring, without_training
from pretrain.scorecards.models import Model
from pretrain.scorecards.records import Metrics
from pretrain.trials.trial import Trial

_KEY = "minimal_pairs"
_METRIC = "accuracy"


@dataclass(kw_only=True)
class MinimalPairsTask(SuiteTask):
    minimal_pairs: list[str] | str = field(metadata=NAMES_FILES)
    validation_pairs: int = 0
    pair_scoring: PairScoring = "pll"

    def prepare(self, split: Split) -> None:
        if self.validation_pairs < (split == "validation"):
            problem = f"validation_pairs is {self.validation_pairs}, but the {split} pairs are to be scored."
            raise UserError(problem, "Set it to the number of pairs of each set that are for validation, such as 100.")
        self.experiment = without_training(self.experiment)
        per_set, skip = (self.validation_pairs, 0) if split == "validation" else (None, self.validation_pairs)
        self.pairs = read_pairs(self.minimal_pairs, self.experiment.data, per_set, skip, key=_KEY)

    def contents(self, split: Split) -> dict[str, Any]:
        return {_KEY: self.identities_of(self.minimal_pairs, _KEY)}

    def scoring(self, model: Model, split: Split, find_records: FindRecords, scratch: Path) -> Scoring:
        return _PairScoring(self, model, split, find_records, scratch)


class _PairScoring(ZeroShotScoring):
    """A model that lacks the head fails this task alone, and is still compared on the others."""

    def __init__(
        self, task: MinimalPairsTask, model: Model, split: Split, find_records: FindRecords, scratch: Path
    ) -> None:
        super().__init__(task, model, split, find_records, scratch, task.pair_scoring)
        self._task = task

    @property
    def metric(self) -> str:
        return _METRIC

    def checks(self) -> list[Step]:
        return [] if self.random_weights else [replace(step, work=_check, fails_alone=True) for step in self.steps()]

    def work(self) -> Callable[[Trial], Metrics]:
        return functools.partial(_score, self._task.pairs, self._task.pair_scoring)

    def entry(self, split: Split) -> str:
        return f"{'first' if split == 'validation' else 'after'}-{self._task.validation_pairs}"


def _check(trial: Trial) -> Metrics:
    check_scores_pairs(replace(trial.experiment, output=None))
    return {}


def _score(pairs: list[MinimalPair], scoring: PairScoring, trial: Trial) -> Metrics:
    found = evaluate_pairs(replace(trial.experiment, output=None), pairs, scoring=scoring)
    by_phenomenon = {f"{_METRIC} of {name}": own[_METRIC] for name, own in found["phenomena"].items()}
    return {name: found[name] for name in (_METRIC, "standard_error", "pairs")} | by_phenomenon
