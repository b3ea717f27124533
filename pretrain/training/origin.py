"""Where a run's first weights come from: its own checkpoint, another run's, a trained model, or chance."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from pretrain.checkpoints.finding import is_checkpoint_or_run, open_named
from pretrain.checkpoints.format import Checkpoint, RunState
from pretrain.config import Experiment
from pretrain.distributed import Ranks
from pretrain.engine.state import WEIGHT
from pretrain.errors import UserError
from pretrain.models.building import build_model, load_model
from pretrain.models.presets import PRESETS
from pretrain.objectives import find_objective
from pretrain.storage.cache import Cache
from pretrain.storage.remote import stage
from pretrain.training.inputs import Inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    model_name: str
    purpose: str | None = None
    """A value of `start.restore`, or "resume". None for a run that starts from no other."""
    folder: Path | None = None
    """Holds the config and the tokenizer of that run."""
    state: RunState | None = None
    checkpoint: Checkpoint | None = None

    @classmethod
    def of_new_run(cls, experiment: Experiment, ranks: Ranks) -> "Origin":
        start, name, cache = experiment.start, experiment.model.name, Cache(experiment.data.cache)
        with ranks.together():
            names_a_run = bool(name and name not in PRESETS and is_checkpoint_or_run(name))
        if start.checkpoint:
            checkpoint = open_named(start.checkpoint, "start.checkpoint", cache, ranks)
        elif ranks.gather(names_a_run)[0]:
            checkpoint = open_named(str(name), "model.name", cache, ranks)
        else:
            return cls(_local_name(experiment, ranks))
        uses_its_config = names_a_run or not name
        model_name = str(checkpoint.path) if uses_its_config else _local_name(experiment, ranks)
        return cls(model_name, start.restore, checkpoint.path, checkpoint.state, checkpoint)

    @classmethod
    def of_own_past(
        cls, experiment: Experiment, ranks: Ranks, folder: Path, state: RunState, checkpoint: Checkpoint | None
    ) -> "Origin":
        """A resumed run needs neither the run nor the trained model that it started from, which may be gone."""
        name = experiment.model.name
        is_described = is_recipe(name) if name else not experiment.start.checkpoint
        return cls(_local_name(experiment, ranks) if is_described else str(folder), "resume", folder, state, checkpoint)

    def make_model(self, inputs: Inputs, seed: int) -> tuple[transformers.PreTrainedModel, str]:
        """The model, and in words where its weights are from."""
        if self.checkpoint:
            model = build_model(inputs.model_class, inputs.config, seed)
            self._fit_weights(model, self.checkpoint)
            return model, f"weights from {self.checkpoint.name}"
        if inputs.source.is_trained:
            return load_model(inputs.model_class, inputs.config, inputs.source.name, seed), "loaded weights"
        return build_model(inputs.model_class, inputs.config, seed), "random weights"

    @torch.no_grad()
    def _fit_weights(self, model: transformers.PreTrainedModel, checkpoint: Checkpoint) -> None:
        """Check the shapes. Copy the values too, unless the engine will read just its own slices of them."""
        fresh = []
        for name, parameter in model.named_parameters():
            stored = checkpoint.shapes.get(f"{WEIGHT}/{name}")
            if stored is None and self.purpose == "weights":
                fresh.append(name)
            elif stored != parameter.shape:
                raise UserError(
                    f"{name} has shape {list(parameter.shape)}, but {stored and list(stored)} in {checkpoint.name}.",
                    "Use the checkpoint's model and objective.",
                )
            elif self.purpose in ("weights", "optimizer"):
                parameter.view(-1).copy_(checkpoint.read(f"{WEIGHT}/{name}", 0, parameter.numel()))
        if fresh:
            log.warning("%s lacks these weights, which start at random: %s", checkpoint.name, ", ".join(fresh))


def is_recipe(model_name: str) -> bool:
    """Whether it names a shape, without weights."""
    return model_name in PRESETS or model_name.endswith(".json")


def _local_name(experiment: Experiment, ranks: Ranks) -> str:
    name = experiment.model.name or find_objective(experiment.objective.name).default_model
    with ranks.together():
        return stage(name, "model.name", Cache(experiment.data.cache))
