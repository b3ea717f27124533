"""Reading a checkpoint by another model's names. A head puts a prefix such as `bert.` before the encoder's weights."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from pretrain.checkpoints.format import Checkpoint
from pretrain.engine.state import WEIGHT
from pretrain.models.subclasses import is_bare

Value = TypeVar("Value")


class RenamedCheckpoint:
    """The names change only between a bare encoder and a model with a head."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint, prefix = checkpoint, f"{model.base_model_prefix}."
        self.name, self.path = checkpoint.name, checkpoint.path
        has_prefix = any(key.startswith(f"{WEIGHT}/{prefix}") for key in checkpoint.shapes)
        self._removed = prefix * (has_prefix and is_bare(model))
        encoder = [name for name, _ in model.base_model.named_parameters()] if model.base_model is not model else []
        is_of_encoder = any(f"{WEIGHT}/{name}" in checkpoint.shapes for name in encoder)
        self._added = prefix * (is_of_encoder and not has_prefix)
        self._keys = {self._key(key): key for key in checkpoint.shapes}
        self.shapes = {own: checkpoint.shapes[key] for own, key in self._keys.items()}

    def renamed(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        return {self._name(name): value for name, value in tensors.items()}

    def read(self, key: str, start: int, count: int) -> torch.Tensor:
        return self._checkpoint.read(self._keys[key], start, count)

    def read_tensor(self, key: str) -> torch.Tensor:
        return self._checkpoint.read_tensor(self._keys[key])

    def _key(self, key: str) -> str:
        kind, _, name = key.partition("/")
        return f"{kind}/{self._name(name)}"

    def _name(self, name: str) -> str:
        return self._added + name.removeprefix(self._removed)
