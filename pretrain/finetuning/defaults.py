"""What a fine-tuning gets for the keys that it leaves out. `docs/finetuning.md` has the measurements."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pretrain.build.starting_point import find_start
from pretrain.config.experiment import DataConfig, Experiment
from pretrain.data.file_patterns import find_files
from pretrain.data.readers.base import WORD_BREAK, Reading, ReadOptions
from pretrain.data.store.bundles import is_store
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.finetuning.task_detection import readable_records
from pretrain.models.building import ModelSource
from pretrain.objectives import find_objective
from pretrain.storage.cache import Cache

_BASE_LEARNING_RATE, _BASE_WIDTH = 5e-5, 768
_HIGHEST_LEARNING_RATE = 1e-3
_EPOCHS, _MOST_EPOCHS = 3, 20
_LEAST_EXAMPLES = 8000
"""That is 250 steps at the default batch size."""


def fill_defaults(experiment: Experiment, json_file: DeepSpeedJson) -> None:
    """Except for what the DeepSpeed JSON sets. It does not communicate."""
    experiment.tokenizer.name = experiment.tokenizer.name or tokenizer_beside(str(experiment.model.name))
    if experiment.optimizer.lr is None and not any(
        map(json_file.get, ("optimizer.params.lr", "scheduler.params.warmup_max_lr"))
    ):
        experiment.optimizer.lr = finetuning_learning_rate(experiment)
    if not (experiment.steps or experiment.tokens or json_file.get("scheduler.params.total_num_steps")):
        experiment.epochs = experiment.epochs or _epochs(experiment)
    experiment.checkpoint.keep = experiment.checkpoint.keep or 1


def tokenizer_beside(model_name: str) -> str | None:
    """A model's config file stands for its shape and its tokenizer, with random weights."""
    config = Path(model_name).expanduser()
    return str(config.parent) if config.is_file() and config.with_name("tokenizer_config.json").is_file() else None


def finetuning_learning_rate(experiment: Experiment) -> float:
    """For `model.name`: the usual rate for a base-sized or a larger model, and four times as much at half the width."""
    config = ModelSource.find(find_start(experiment).model_name).config(experiment.model.overrides, None)
    width = getattr(config, "hidden_size", None) or _BASE_WIDTH
    rate = _BASE_LEARNING_RATE * max(1, _BASE_WIDTH / width) ** 2
    return float(f"{min(rate, _HIGHEST_LEARNING_RATE):.2g}")


def _epochs(experiment: Experiment) -> int:
    records = _training_records(experiment.data, experiment.objective.name)
    return min(max(_EPOCHS, round(_LEAST_EXAMPLES / max(records, 1))), _MOST_EPOCHS)


def _training_records(data: DataConfig, objective: str) -> float:
    """About how many there are, if they are few. Files that are tokenized already are taken to have many."""
    cache, needs = Cache(data.cache), find_objective(objective).needs
    files, most = find_files(data.train, "data.train", cache.folder), data.max_examples or math.inf
    if any(map(is_store, files)):
        return most
    options = replace(ReadOptions.of(data, needs.column, needs.label_kind), skip_bad_records=True)
    records = readable_records(Reading(file.local(cache), options, str(file)) for file in files)
    kept = 1 if data.eval else 1 - data.holdout
    if data.examples_per_class:
        counts = Counter(name for record in records for name in str(record.label).split(WORD_BREAK))
        found = sum(min(data.examples_per_class, kept * count) for count in counts.values())
    else:
        found = kept * sum(1 for _ in itertools.islice(records, _LEAST_EXAMPLES))
    return min(most, found or math.inf)  # preprocessed examples do not read as records
