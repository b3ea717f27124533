"""Minimal pairs, which need no training. The first pairs of each set are for validation, and the rest are the test."""

import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pretrain.build.minimal_pairs import MinimalPair, read_pairs
from pretrain.config.experiment import BatchConfig, DataConfig, Experiment
from pretrain.errors import RunFailed, UserError
from pretrain.evaluation.minimal_pairs import Scoring as PairScoring
from pretrain.evaluation.standalone import check_scores_pairs, evaluate_pairs
from pretrain.models.building import ModelSource, build_model
from pretrain.objectives import find_objective
from pretrain.objectives.builtin.lm import CAUSAL
from pretrain.scorecards.kinds.base import NAMES_FILES, FindRecords, Scoring, Split, Step, SuiteTask, deciding_settings
from pretrain.scorecards.models import Model, named_tokenizer
from pretrain.scorecards.records import Metrics
from pretrain.storage.atomic import atomic
from pretrain.storage.cache import Cache
from pretrain.tokenization.tokenizer import Vocabulary, save_tokenizer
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
        # The suite's settings for training must not cost these scores when they change.
        given, data = self.experiment, self.experiment.data
        reading = {key: getattr(data, key) for key in ("cache", "format", "encoding", "quoting", "skip_bad_records")}
        kept = {key: getattr(given, key) for key in ("model", "tokenizer", "deepspeed", "device", "hang_timeout")}
        batch = BatchConfig(micro_tokens=given.batch.micro_tokens)
        self.experiment = Experiment(data=DataConfig(**reading), batch=batch, **kept)
        per_set, skip = (self.validation_pairs, 0) if split == "validation" else (None, self.validation_pairs)
        self.pairs = read_pairs(self.minimal_pairs, data, per_set, skip, key=_KEY)

    def contents(self, split: Split) -> dict[str, Any]:
        return {_KEY: self.identities_of(self.minimal_pairs, _KEY)}

    def scoring(self, model: Model, split: Split, find_records: FindRecords, scratch: Path) -> Scoring:
        return _PairScoring(self, model, split, find_records, scratch)


class _PairScoring(Scoring):
    """A model that lacks the head fails this task alone, and is still compared on the others."""

    def __init__(
        self, task: MinimalPairsTask, model: Model, split: Split, find_records: FindRecords, scratch: Path
    ) -> None:
        super().__init__(task, model, split)
        self._task, self._experiment = task, model.placed_in(task.experiment)
        self._objective = "lm" if model.objective in CAUSAL else "mlm"
        described = [model.identity, self._objective, deciding_settings(self._experiment), task.pair_scoring]
        self.records = find_records([*described, self.contents])
        self._random_weights = None if model.folder else scratch / self.records.folder.name

    @property
    def metric(self) -> str:
        return _METRIC

    def checks(self) -> list[Step]:
        if self._random_weights:
            return []
        return [replace(step, work=_check, fails_alone=True) for step in self.steps()]

    def steps(self) -> list[Step]:
        if metrics := self.records.scores.get(entry := self._entry(self.split)):
            if math.isnan(metrics[_METRIC]):
                raise RunFailed("The model's scores are not finite.", "Name another, such as an earlier checkpoint.")
            return []
        if self._random_weights and not self._experiment.tokenizer.name:
            raise UserError(f"{self.model.name} has no tokenizer.", "Name one in tokenizer.name.")
        experiment = replace(self._experiment, output=str(self.records.folder / entry))
        if self._random_weights:
            experiment.model = replace(experiment.model, name=str(self._random_weights))
        work = functools.partial(_score, self._task.pairs, self._task.pair_scoring)
        return [Step(self.title, experiment, entry=entry, work=work)]

    def begin(self, step: Step) -> None:
        """Only a folder with weights can be scored."""
        if not self._random_weights or self._random_weights.exists():
            return
        experiment = self._experiment
        tokenizer = named_tokenizer(experiment.tokenizer, Cache(experiment.data.cache))
        config = ModelSource.find(self.model.source).config(experiment.model.overrides, Vocabulary.of(tokenizer))
        model = build_model(find_objective(self._objective).head_class.model_class(config), config, experiment.seed)
        with atomic(self._random_weights) as draft:
            model.save_pretrained(draft)
            save_tokenizer(tokenizer, draft)

    def result(self) -> dict[str, Any]:
        def summary(split: Split) -> dict[str, Any] | None:
            metrics = self.records.scores.get(self._entry(split))
            return {"mean": metrics[_METRIC], "std": None, "seeds": {}} if metrics else None

        return (summary(self.split) or {}) | {"validation": summary("validation")}

    def _entry(self, split: Split) -> str:
        return f"{'first' if split == 'validation' else 'after'}-{self._task.validation_pairs}"


def _check(trial: Trial) -> Metrics:
    check_scores_pairs(replace(trial.experiment, output=None))
    return {}


def _score(pairs: list[MinimalPair], scoring: PairScoring, trial: Trial) -> Metrics:
    found = evaluate_pairs(replace(trial.experiment, output=None), pairs, scoring=scoring)
    by_phenomenon = {f"{_METRIC} of {name}": own[_METRIC] for name, own in found["phenomena"].items()}
    return {name: found[name] for name in (_METRIC, "standard_error", "pairs")} | by_phenomenon
