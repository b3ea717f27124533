"""From wide weights, compactors and gates to a stock narrow model. Nothing here needs a running model."""

import copy
import math
from collections.abc import Iterable, Mapping

import torch
import transformers
from torch.nn import functional

from pretrain.compress.channels import INPUT, OUTPUT, Channels, fold
from pretrain.compress.layout import RESIDUAL, Layout
from pretrain.engine.model_transform import Weights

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
