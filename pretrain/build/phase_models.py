"""Handing one phase's model on to the next, which may have more positions or another head."""

import math

import torch

from pretrain.build.identity import changed_model_fields
from pretrain.build.inputs import Inputs
from pretrain.build.weight_names import RenamedCheckpoint
from pretrain.checkpoints.format import Checkpoint
from pretrain.engine.state import WEIGHT
from pretrain.errors import UserError
from pretrain.models.adapting import copy_into
from pretrain.models.building import build_model, max_positions, reserved_rows

_SET_IT_ONCE = "A phase may change positions, the RoPE base and dropout. Set anything else outside `phases`."


def check_succession(before: Inputs, after: Inputs) -> None:
    """Refuse a phase whose model cannot take the weights of the one before it."""
    names = before.objective.config.name, after.objective.config.name
    if names.count("electra") == 1:
        problem = f"objective.name cannot change from {names[0]} to {names[1]}, since electra trains two models."
        raise UserError(problem, "Start a run of its own from the first one's model/.")
    for key, old, new in changed_model_fields(before.config, after.config):
        raise UserError(f"the model's {key} cannot change between phases, as from {old} to {new}.", _SET_IT_ONCE)
    with torch.device("meta"):
        earlier, later = (build_model(one.model_class, one.config, seed=0) for one in (before, after))
    if (positions := max_positions(later) or 0) < (max_positions(earlier) or 0):
        problem = f"max_position_embeddings cannot fall, as from {max_positions(earlier):,} positions to {positions:,}."
        raise UserError(problem, "Lower only data.max_length.")
    weights = dict(earlier.base_model.named_parameters())
    for name, parameter in later.base_model.named_parameters():
        if "pooler" in name or (name in weights and copy_into(parameter, name, weights[name], reserved_rows(later))):
            continue
        raise UserError(
            f"the model of the phase before it has no {name} of shape {list(parameter.shape)}.", _SET_IT_ONCE
        )


class NewWeights:
    """What a phase's model begins with that the last checkpoint lacks: a longer table of positions, or a new head."""

    def __init__(self, model: torch.nn.Module, checkpoint: Checkpoint) -> None:
        self.step, self.checkpoint = checkpoint.state.progress.steps, RenamedCheckpoint(checkpoint, model)
        self.tensors = {
            name: parameter.detach().clone()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and self.checkpoint.shapes.get(f"{WEIGHT}/{name}") != parameter.shape
        }


class HandedOn:
    """That checkpoint, as the phase's engine reads it. The optimizer's state for new values is zero."""

    def __init__(self, new: NewWeights) -> None:
        self._checkpoint = checkpoint = new.checkpoint
        self._new = new.tensors
        self.shapes = {key: shape for key, shape in checkpoint.shapes.items() if key.partition("/")[2] not in self._new}
        for name, tensor in self._new.items():
            self.shapes |= {f"{kind}/{name}": tuple(tensor.shape) for kind in _kinds_of_state(checkpoint, name)}

    def read(self, key: str, start: int, count: int) -> torch.Tensor:
        kind, _, name = key.partition("/")
        if name not in self._new:
            return self._checkpoint.read(key, start, count)
        if kind == WEIGHT:
            return self._new[name].flatten()[start : start + count]
        # A table grows by rows, so its flattened values stay where they were.
        stored = min(count, math.prod(self._checkpoint.shapes.get(key, [0])) - start)
        values = torch.zeros(count)
        if stored > 0:
            values[:stored] = self._checkpoint.read(key, start, stored)
        return values


def _kinds_of_state(checkpoint: RenamedCheckpoint, name: str) -> set[str]:
    """The weight's own, or all for a new one. Adafactor's state has other shapes, and starts afresh."""
    keys = [(*key.partition("/"), shape) for key, shape in checkpoint.shapes.items()]
    if any(shape != checkpoint.shapes[f"{WEIGHT}/{owner}"] for _, _, owner, shape in keys):
        return {WEIGHT}
    return {kind for kind, _, owner, _ in keys if owner == name} or {key[0] for key in keys}
