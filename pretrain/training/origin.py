"""Where a run's first weights come from: its own checkpoint, another run's, a trained model, or chance."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from pretrain.checkpoints.format import Checkpoint, RunState
from pretrain.checkpoints.history import is_checkpoint_or_run, open_named
from pretrain.config import Experiment
from pretrain.distributed import Ranks
from pretrain.engine.state import WEIGHT
from pretrain.errors import UserError
from pretrain.models.building import build_model, load_model
from pretrain.objectives import find_objective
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
        start, name = experiment.start, experiment.model.name
        if start.checkpoint:
            checkpoint = open_named(start.checkpoint, "start.checkpoint", ranks)
        elif name and is_checkpoint_or_run(name):
            checkpoint = open_named(name, "model.name", ranks)
        else:
            return cls(name or find_objective(experiment.objective.name).default_model)
        return cls.of_run(experiment, start.restore, checkpoint.path, checkpoint.state, checkpoint)

    @classmethod
    def of_run(
        cls, experiment: Experiment, purpose: str, folder: Path, state: RunState, checkpoint: Checkpoint | None
    ) -> "Origin":
        """A resumed run does not need the run that it started from, which may be gone by now."""
        name = experiment.model.name
        if not name and not experiment.start.checkpoint:
            name = find_objective(experiment.objective.name).default_model
        if not name or is_checkpoint_or_run(name):
            name = str(folder)
        return cls(name, purpose, folder, state, checkpoint)

    def make_model(self, inputs: Inputs, seed: int) -> tuple[transformers.PreTrainedModel, str]:
        """The model, and in words where its weights are from."""
        if self.checkpoint:
            model = build_model(inputs.model_class, inputs.config, seed)
            self._fit_weights(model, self.checkpoint)
            return model, f"weights from {self.checkpoint.path}"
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
                    f"{name} has shape {list(parameter.shape)}, but {stored and list(stored)} in {checkpoint.path}.",
                    "Use the checkpoint's model and objective.",
                )
            elif self.purpose in ("weights", "optimizer"):
                parameter.view(-1).copy_(checkpoint.read(f"{WEIGHT}/{name}", 0, parameter.numel()))
        if fresh:
            log.warning("%s lacks these weights, which start at random: %s", checkpoint.path, ", ".join(fresh))
