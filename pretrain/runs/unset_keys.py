"""When a run goes on, a key that is not set takes the value that the run recorded, and not today's default."""

import copy
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from pretrain.config.config_file import settings_of
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import checked_copy
from pretrain.config.phases import LENGTH
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.engine.json_merge import DEEPSPEED_SCHEDULES
from pretrain.runs.single_texts import NO_SECOND_TEXT

_ALTERNATIVES = (LENGTH, ("batch.sequences", "batch.tokens"))
# For these, null does not ask for a default. It turns a feature off, or leaves a choice to the machine, to a
# checkpoint or to the files, which may have been converted.
_MEANT_AS_NULL = """
    output model.name tokenizer start deepspeed data.cache batch.micro_tokens checkpoint.background
    time_limit tracking guard.spike compress.width data.probe data.weights data.temperature data.words_column
    data.format data.text_column data.target_column data.label_column data.quoting data.encoding
    data.pairs_per_set data.similarity data.retrieval teacher.name model.layers
    objective.final_mask_rate objective.max_predictions objective.segmenter
""".split()
_IN_JSON = {
    "optimizer.name": ["optimizer.type"],
    "optimizer.lr": ["optimizer.params.lr", "scheduler.params.warmup_max_lr"],
    **{f"optimizer.{name}": [f"optimizer.params.{name}"] for name in ("betas", "eps", "weight_decay", "momentum")},
    "schedule.name": ["scheduler.type"],
    "schedule.decay": ["scheduler.type"],
    "schedule.min_lr_ratio": ["scheduler.type"],
    "schedule.warmup": ["scheduler.params.warmup_num_steps"],
    "steps": ["scheduler.params.total_num_steps"],
    "batch.sequences": ["train_batch_size", "train_micro_batch_size_per_gpu"],
}
# Each has a meaning only for some values of another key.
_DEPENDS_ON = {
    "schedule.decay": "schedule.name",
    "optimizer.momentum": "optimizer.name",
    "compress.every": "compress.width",
    "compress.lr": "compress.width",
}


def with_recorded_values(experiment: Experiment, recorded: Mapping[str, Any]) -> Experiment:
    """A copy. A key that the DeepSpeed JSON gives counts as set."""
    if not recorded:
        return experiment
    given, json_file = settings_of(experiment), DeepSpeedJson.read(experiment.deepspeed or {})
    result = copy.deepcopy(experiment)

    def is_set(key: str) -> bool:
        if key in LENGTH and experiment.phases:
            return True
        return given[key] is not None or any(json_file.get(name) is not None for name in _IN_JSON.get(key, ()))

    for key in given:
        section, _, name = key.rpartition(".")
        alternatives = next((keys for keys in _ALTERNATIVES if key in keys), [key])
        stays_null = {key, section} & set(_MEANT_AS_NULL) and (key, recorded.get(key)) != NO_SECOND_TEXT
        if recorded.get(key) is None or stays_null or any(map(is_set, alternatives)):
            continue
        if (other := _DEPENDS_ON.get(key)) and attrgetter(other)(result) != recorded.get(other):
            continue
        value = DEEPSPEED_SCHEDULES.get(recorded[key], recorded[key]) if key == "schedule.name" else recorded[key]
        setattr(getattr(result, section) if section else result, name, value)
    return checked_copy(result)
