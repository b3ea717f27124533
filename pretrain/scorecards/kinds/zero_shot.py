"""What the tasks without training share: one evaluation for each model, and no seeds."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrain.config.experiment import BatchConfig, DataConfig, Experiment
from pretrain.errors import RunFailed, UserError
from pretrain.models.building import ModelSource, build_model
from pretrain.objectives import find_objective
from pretrain.objectives.builtin.lm import CAUSAL
from pretrain.scorecards.kinds.base import FindRecords, Scoring, Split, Step, SuiteTask, deciding_settings
from pretrain.scorecards.models import Model, named_tokenizer
from pretrain.scorecards.records import Metrics
from pretrain.storage.atomic import atomic
from pretrain.storage.cache import Cache
from pretrain.tokenization.tokenizer import Vocabulary, save_tokenizer
from pretrain.trials.trial import Trial

_READING = ("cache", "format", "encoding", "quoting", "skip_bad_records")


def without_training(given: Experiment, *data_keys: str) -> Experiment:
    """The suite's settings for training must not cost these scores when they change."""
    data = DataConfig(**{key: getattr(given.data, key) for key in (*_READING, *data_keys)})
    kept = {key: getattr(given, key) for key in ("model", "tokenizer", "deepspeed", "device", "hang_timeout")}
    return Experiment(data=data, batch=BatchConfig(micro_tokens=given.batch.micro_tokens), **kept)


class ZeroShotScoring(Scoring):
    def __init__(
        self, task: SuiteTask, model: Model, split: Split, find_records: FindRecords, scratch: Path, method: Any
    ) -> None:
        """`method` is what else decides the score."""
        super().__init__(task, model, split)
        self._experiment = model.placed_in(task.experiment)
        self._objective = "lm" if model.objective in CAUSAL else "mlm"
        described = [model.identity, self._objective, deciding_settings(self._experiment), method]
        self.records = find_records([*described, self.contents])
        self.random_weights = None if model.folder else scratch / self.records.folder.name

    @abstractmethod
    def work(self) -> Callable[[Trial], Metrics]:
        """It may run in another process."""

    @abstractmethod
    def entry(self, split: Split) -> str:
        """The name under which that split's metrics are recorded."""

    def steps(self) -> list[Step]:
        if metrics := self.records.scores.get(entry := self.entry(self.split)):
            if math.isnan(metrics[self.metric]):
                raise RunFailed("The model's scores are not finite.", "Name another, such as an earlier checkpoint.")
            return []
        if self.random_weights and not self._experiment.tokenizer.name:
            raise UserError(f"{self.model.name} has no tokenizer.", "Name one in tokenizer.name.")
        experiment = replace(self._experiment, output=str(self.records.folder / entry))
        if self.random_weights:
            experiment.model = replace(experiment.model, name=str(self.random_weights))
        return [Step(self.title, experiment, entry=entry, work=self.work())]

    def begin(self, step: Step) -> None:
        """Only a folder with weights can be scored."""
        if not self.random_weights or self.random_weights.exists():
            return
        experiment = self._experiment
        tokenizer = named_tokenizer(experiment.tokenizer, Cache(experiment.data.cache))
        config = ModelSource.find(self.model.source).config(experiment.model.overrides, Vocabulary.of(tokenizer))
        model = build_model(find_objective(self._objective).head_class.model_class(config), config, experiment.seed)
        with atomic(self.random_weights) as draft:
            model.save_pretrained(draft)
            save_tokenizer(tokenizer, draft)

    def result(self) -> dict[str, Any]:
        def summary(split: Split) -> dict[str, Any] | None:
            metrics = self.records.scores.get(self.entry(split))
            return {"mean": metrics[self.metric], "std": None, "seeds": {}} if metrics else None

        return (summary(self.split) or {}) | {"validation": summary("validation")}
