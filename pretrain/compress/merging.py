"""From wide weights, compactors and gates to a stock narrow model. Nothing here needs a running model."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping

import torch
import transformers
from torch.nn import functional

from pretrain.checkpoints.format import Checkpoint
from pretrain.compress.channels import INPUT, OUTPUT, Channels, fold
from pretrain.compress.layout import RESIDUAL, Layout
from pretrain.engine.model_transform import Weights
from pretrain.engine.state import WEIGHT
from pretrain.errors import UserError

GATE = "gate"
"""A checkpoint has `gate/GROUP` for each group of channels."""

Tensors = Mapping[str, torch.Tensor]


def merge(layout: Layout, weights: Tensors, gates: Tensors) -> tuple[transformers.PreTrainedConfig, Weights]:
    """`weights` has each tied parameter once, under its first name. The result has none that are tied."""
    assert is_narrow(layout, gates)
    config = copy.deepcopy(layout.config)
    # The two vocabulary tables have gone through different compactors.
    config.update(layout.narrow_fields | {"tie_word_embeddings": False})
    narrow = fold_all(layout, weights, gates)
    # Training kept dividing the attention scores by the square root of the wide head size.
    factor = math.sqrt(config.hidden_size // config.num_attention_heads / layout.head_size)
    return config, {name: tensor * factor if ".query." in name else tensor for name, tensor in narrow.items()}


def merge_checkpoint(checkpoint: Checkpoint) -> tuple[transformers.PreTrainedConfig, Weights]:
    """For one whose state `is_compressing`. The wide weights and the compactors are read one module at a time."""
    stored, weights, gates = (
        checkpoint.state.recorded,
        CheckpointTensors(checkpoint, WEIGHT),
        CheckpointTensors(checkpoint, GATE),
    )
    config = transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)
    layout = Layout(config, stored("compress.width"), stored("compress.strategy")).for_parameters(weights)
    if not is_narrow(layout, gates):
        raise UserError(
            f"{checkpoint.name} is of a model that is still being made narrower.", "Use a later checkpoint of that run."
        )
    return merge(layout, weights, gates)


class CheckpointTensors(Tensors):
    """A checkpoint's tensors of one kind, each read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint, kind: str) -> None:
        self._checkpoint = checkpoint
        self._keys = {key.removeprefix(f"{kind}/"): key for key in checkpoint.shapes if key.startswith(f"{kind}/")}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._checkpoint.read_tensor(self._keys[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def is_narrow(layout: Layout, gates: Tensors) -> bool:
    """Whether every channel is either fully kept or removed, and the target is reached."""
    return all((values > 0).sum() == (values == 1).sum() == layout.group(name).target for name, values in gates.items())


def fold_all(layout: Layout, weights: Tensors, gates: Tensors) -> Weights:
    """The stock parameters, with the compactors multiplied in and without the channels that were removed."""
    channels = {name: Channels().set_gates(gates[name], layout.group(name)) for name in gates}
    origins, narrow = _untied(weights), {}

    def wide(name: str) -> torch.Tensor:
        return weights[origins[name]]

    for module in [name.removesuffix(".weight") for name in origins if name.endswith(".weight")]:
        weight, bias = f"{module}.weight", f"{module}.bias"
        if not (sides := layout.sides(module)):  # an embedding table
            compactor = wide(f"{module.rpartition('.')[0]}.LayerNorm.{OUTPUT}")
            narrow[weight] = functional.linear(wide(weight), channels[RESIDUAL].rows_of(compactor))
        elif f"{module}.{INPUT}" not in origins:  # a norm
            narrow |= {name: channels[str(sides[1])].rows_of(wide(name)) for name in (weight, bias)}
        else:
            inputs = channels[sides[0]].rows_of(wide(f"{module}.{INPUT}"))
            outputs = channels[sides[1]].rows_of(wide(f"{module}.{OUTPUT}")) if sides[1] else None
            narrow[weight], narrow[bias] = fold(wide(weight), wide(bias).clone(), inputs, outputs)
    return narrow | {name: wide(name) for name in origins if name not in narrow and not name.endswith((INPUT, OUTPUT))}


def _untied(names: Iterable[str]) -> dict[str, str]:
    """For each parameter, the name under which its values are held."""
    origins = {name: name for name in names}
    words = next(name for name in origins if name.endswith(".word_embeddings.weight"))
    for head in [name.removesuffix(f".decoder.{INPUT}") for name in origins if name.endswith(f".decoder.{INPUT}")]:
        origins.setdefault(f"{head}.decoder.weight", words)
        origins.setdefault(f"{head}.decoder.bias", f"{head}.bias")
    return origins
