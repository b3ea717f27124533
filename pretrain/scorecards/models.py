"""The models that are scored: their weights held still, what identifies them, and their shapes with random weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from pretrain.build.starting_point import find_start, is_architecture
from pretrain.checkpoints.history import CheckpointHistory
from pretrain.config.experiment import Experiment, TokenizerConfig
from pretrain.conversion.formats.huggingface import local_folder
from pretrain.errors import UserError
from pretrain.evaluation.trained_model import trained_objective
from pretrain.finetuning.defaults import tokenizer_beside
from pretrain.finetuning.starting_weights import held_weights, hold_weights
from pretrain.models.building import ModelSource
from pretrain.models.config_checks import is_read
from pretrain.runs.trained_with import weights_digest
from pretrain.storage.atomic import atomic, write_json
from pretrain.storage.cache import Cache, digest
from pretrain.storage.remote import stage
from pretrain.tokenization.encoders import encoder_of
from pretrain.tokenization.tokenizer import load_tokenizer, save_tokenizer

_OF_THE_HEAD = ("id2label", "label2id", "num_labels", "problem_type")
_NOT_OF_THE_SHAPE = (*_OF_THE_HEAD, "_name_or_path", "architectures", "dtype", "transformers_version")


@dataclass(frozen=True)
class Model:
    name: str
    """As it is shown."""
    source: str
    """What a trial has in `model.name`."""
    identity: str
    """It follows the weights, the config and the tokenizer, and not where they are."""
    objective: str
    """The one that its head is for."""
    folder: Path | None = None
    """Where the weights are. None if they are random."""
    random: "Model | None" = None

    def placed_in(self, experiment: Experiment) -> Experiment:
        tokenizer = experiment.tokenizer
        if not self.folder:
            name = tokenizer.name or tokenizer_beside(self.source)
            tokenizer = dataclasses.replace(tokenizer, name=name, replace=False)
        model = dataclasses.replace(experiment.model, name=self.source)
        return dataclasses.replace(experiment, model=model, tokenizer=tokenizer)


def checkpoints_of(names: Sequence[str]) -> dict[str, int | None]:
    """Each run is replaced by its checkpoints, the oldest first, with their steps."""
    steps: dict[str, int | None] = {}
    for name in names:
        history = CheckpointHistory(Path(name).expanduser())
        found = {history.name_of(step): step for step in sorted(history.steps())}
        steps.update(found or dict.fromkeys([name]))
    if all(step is None for step in steps.values()):
        raise UserError("--checkpoints is set, but no model is a local run with checkpoints.", "Name a run's folder.")
    return steps


def open_model(name: str, experiment: Experiment, scratch: Path, with_random: bool) -> Model:
    """`scratch` gets a run's weights, which it might prune or replace meanwhile, and the shape without them."""
    cache, holder = Cache(experiment.data.cache), scratch / digest(name)
    holder.mkdir(parents=True)
    hold_weights(holder, name, cache)
    held = str(held_weights(holder) or name)
    start = find_start(dataclasses.replace(experiment, model=dataclasses.replace(experiment.model, name=held)))
    source, objective = ModelSource.find(start.model_name), trained_objective(start)
    if is_architecture(start.model_name):
        return Model(name, held, digest(dict(source.fields)), objective)
    settings, folder = experiment.tokenizer, local_folder(source.name)
    is_named = settings.name and not settings.replace
    tokenizer = named_tokenizer(settings, cache) if is_named else load_tokenizer(source.name, key="model.name")
    identity = digest([weights_digest(folder, cache), tokenizer_identity(tokenizer)])
    random = _with_random_weights(name, source, tokenizer, objective, scratch) if with_random else None
    return Model(name, held, identity, objective, folder, random)


def named_tokenizer(settings: TokenizerConfig, cache: Cache) -> transformers.PreTrainedTokenizerBase:
    return load_tokenizer(stage(str(settings.name), "tokenizer.name", cache), settings.lowercase, settings.kind)


def tokenizer_identity(tokenizer: transformers.PreTrainedTokenizerBase) -> list[Any]:
    return [encoder_of(tokenizer).digest, tokenizer.special_tokens_map]


def _with_random_weights(
    name: str, source: ModelSource, tokenizer: transformers.PreTrainedTokenizerBase, objective: str, scratch: Path
) -> Model:
    config = source.config({}, None)
    shape = {key: value for key, value in config.to_dict().items() if key not in _NOT_OF_THE_SHAPE}
    identity = digest([{key: shape[key] for key in shape if is_read(key, config)}, tokenizer_identity(tokenizer)])
    if not (folder := scratch / identity).exists():
        with atomic(folder) as draft:
            save_tokenizer(tokenizer, draft)
            fields = {key: value for key, value in source.fields.items() if key not in _OF_THE_HEAD}
            write_json(draft / "config.json", {"transformers_version": transformers.__version__} | fields)
    return Model(f"{name} with random weights", str(folder / "config.json"), identity, objective)
