"""Where a run's first weights come from: its own checkpoint, another run's, a trained model, or chance."""

import logging
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers.utils import GENERATION_CONFIG_NAME

from pretrain.build.inputs import Inputs
from pretrain.checkpoints.finding import is_checkpoint_or_run, open_named
from pretrain.checkpoints.format import Checkpoint, RunState
from pretrain.config.experiment import Experiment
from pretrain.conversion.caching import as_transformers_folder
from pretrain.distributed import Ranks
from pretrain.engine.state import WEIGHT
from pretrain.errors import UserError
from pretrain.models.adapting import add_words, copy_into, deep_init, untie
from pretrain.models.building import build_model, load_model, reserved_rows
from pretrain.models.exporting import EXTRA, UNTRAINED_FILE
from pretrain.models.presets import PRESETS
from pretrain.objectives import find_objective
from pretrain.storage.cache import Cache
from pretrain.storage.remote import stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    model_name: str
    purpose: str | None = None
    """A value of `start.restore`, or "resume". None for a run that starts from no other."""
    folder: Path | None = None
    """Holds the config and the tokenizer of that run."""
    state: RunState | None = None
    checkpoint: Checkpoint | None = None
    unchanged: Set[str] = frozenset()
    """For a resumed run, the keys of the model and the tokenizers that name what they did before."""

    @classmethod
    def of_new_run(cls, experiment: Experiment, ranks: Ranks) -> "StartingPoint":
        start, name, cache = experiment.start, experiment.model.name, Cache(experiment.data.cache)
        with ranks.together():
            names_a_run = bool(name and name not in PRESETS and is_checkpoint_or_run(name))
        if start.checkpoint:
            checkpoint = open_named(start.checkpoint, "start.checkpoint", cache, ranks)
        elif ranks.gather(names_a_run)[0]:
            checkpoint = open_named(str(name), "model.name", cache, ranks)
            if checkpoint.state.is_compressing:  # its weights are a model only when merged with their compactors
                with ranks.together():
                    return cls(as_transformers_folder(str(checkpoint.path), experiment, cache))
        else:
            return cls(_local_name(experiment, ranks))
        uses_its_config = names_a_run or not name
        model_name = str(checkpoint.path) if uses_its_config else _local_name(experiment, ranks)
        return cls(model_name, start.restore, checkpoint.path, checkpoint.state, checkpoint)

    @classmethod
    def of_own_past(
        cls,
        experiment: Experiment,
        ranks: Ranks,
        folder: Path,
        state: RunState,
        checkpoint: Checkpoint | None,
        unchanged: Set[str],
    ) -> "StartingPoint":
        """A resumed run needs neither the run nor the trained model that it started from, which may be gone."""
        name = experiment.model.name
        is_described = is_recipe(name) if name else not experiment.start.checkpoint
        if name and name not in PRESETS and "model.name" in unchanged:  # a config file may be gone too
            is_described &= all(ranks.gather(Path(name).expanduser().exists()))
        model_name = _local_name(experiment, ranks) if is_described else str(folder)
        return cls(model_name, "resume", folder, state, checkpoint, unchanged)

    def make_model(self, inputs: Inputs, experiment: Experiment) -> tuple[transformers.PreTrainedModel, str]:
        """The model with the objective's own modules, and in words where its weights are from."""
        source, seed = inputs.source, experiment.seed
        is_loaded = source.is_trained and not self.state
        if inputs.adds_words and self.state and self.purpose != "resume":
            raise UserError("Words cannot be added to a checkpoint.", "Start from the run's model/, in model.name.")
        if is_loaded:
            model = load_model(inputs.model_class, inputs.config, source.name, seed, source.fields)
            add_words(model, inputs.former_pieces)
        else:
            model = build_model(inputs.model_class, inputs.config, seed)
            if experiment.model.deep_init:
                deep_init(model)
        if experiment.model.deep_init and is_loaded:
            log.warning("model.deep_init has no effect on loaded weights")
        if experiment.model.overrides.get("tie_word_embeddings") is False:
            untie(model, ["lm_head.weight"])  # which T5's config does not do
        if self.checkpoint:
            untie(model, {key.removeprefix(f"{WEIGHT}/") for key in self.checkpoint.shapes})
        if extra := inputs.objective.extra_modules(model, source.name if is_loaded else None):
            setattr(model, EXTRA, torch.nn.ModuleDict(extra))
        if self.checkpoint:
            self._fit_weights(model, self.checkpoint)
            if model.can_generate() and (self.checkpoint.path / GENERATION_CONFIG_NAME).exists():
                model.generation_config = transformers.GenerationConfig.from_pretrained(self.checkpoint.path)
            return model, f"weights from {self.checkpoint.name}"
        return model, "loaded weights" if is_loaded else "random weights"

    def _fit_weights(self, model: transformers.PreTrainedModel, checkpoint: Checkpoint) -> None:
        """Check the shapes. Copy the values too, unless the engine will read just its own slices of them."""
        fresh = []
        if (file := checkpoint.path / UNTRAINED_FILE).exists():
            own = model.state_dict()
            for name, tensor in load_file(file).items():
                if name in own and own[name].shape == tensor.shape:
                    own[name].copy_(tensor)
        for name, parameter in (entry for entry in model.named_parameters() if entry[1].requires_grad):
            key = f"{WEIGHT}/{name}"
            shape = checkpoint.shapes.get(key)
            fits = shape == parameter.shape
            if shape and (self.purpose == "weights" or (fits and self.purpose == "optimizer")):
                fits = copy_into(parameter, name, checkpoint.read_whole(key), reserved_rows(model))
            if not fits and self.purpose == "weights" and (shape is None or "classifier." in name):
                fresh.append(name)
            elif not fits:
                raise UserError(
                    f"{name} has shape {list(parameter.shape)}, but {shape and list(shape)} in {checkpoint.name}.",
                    "Use the checkpoint's model and objective.",
                )
        if fresh:
            shown = ", ".join(fresh[:8]) + ", and more" * (len(fresh) > 8)
            log.warning("%s lacks these weights, which start at random: %s", checkpoint.name, shown)


def is_recipe(model_name: str) -> bool:
    """Whether it names a shape, without weights."""
    return model_name in PRESETS or model_name.endswith(".json")


def _local_name(experiment: Experiment, ranks: Ranks) -> str:
    name = experiment.model.name or find_objective(experiment.objective.name).default_model
    cache = Cache(experiment.data.cache)
    with ranks.together():
        local = stage(name, "model.name", cache)
        return local if is_recipe(name) else as_transformers_folder(local, experiment, cache)
