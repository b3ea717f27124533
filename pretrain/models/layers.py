"""An encoder's stack of layers, and a shallower model that keeps some of them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from pretrain.errors import UserError
from pretrain.models.building import with_weights


def layer_stack(model: transformers.PreTrainedModel) -> tuple[str, torch.nn.ModuleList] | None:
    """With its name in the model. None if the layers share their weights, or form two stacks."""
    stacks = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and name.rpartition(".")[2] in ("layer", "layers", "h")
    ]
    return stacks[0] if len(stacks) == 1 and len(stacks[0][1]) == model.config.num_hidden_layers else None


def with_depth(config: transformers.PreTrainedConfig, depth: int) -> dict[str, Any]:
    """The overrides that leave a model its first layers."""
    kinds = getattr(config, "layer_types", None)
    count = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    return {count: depth} | ({"layer_types": kinds[:depth]} if kinds else {})


def check_layers(config: transformers.PreTrainedConfig, layers: Sequence[int]) -> None:
    if layers[-1] >= (depth := config.num_hidden_layers):
        raise UserError(f"model.layers has {layers[-1]}, but the model has {depth} layers.", "They count from 0.")
    kinds = getattr(config, "layer_types", None) or [None] * depth
    for place, layer in enumerate(layers):
        if kinds[layer] != kinds[place]:  # transformers 4 would derive the kind from the place
            raise UserError(
                f"model.layers puts layer {layer}, which has {kinds[layer]}, in a place for {kinds[place]}.",
                "Keep the model's pattern of global and local layers, as in [0, 1, 2, 6, 7, 8].",
            )


def whole_config(config: transformers.PreTrainedConfig, stored: transformers.PreTrainedConfig) -> Any:
    """`config`, with all the layers that `stored` has."""
    whole = copy.deepcopy(config)
    whole.update(with_depth(stored, stored.num_hidden_layers))
    return whole


def keep_layers(
    whole: transformers.PreTrainedModel, config: transformers.PreTrainedConfig, layers: Sequence[int], seed: int
) -> transformers.PreTrainedModel:
    """`config` is that of the result. `whole` cannot be used afterwards."""
    if not (found := layer_stack(whole)):
        raise UserError(f"model.layers cannot choose among the layers of {config.model_type}.", "Leave it out.")
    name, stack = found
    for place, layer in enumerate(layers):
        if stack[layer].state_dict().keys() != stack[place].state_dict().keys():
            problem = f"model.layers puts layer {layer} in the place of layer {place}, which has other weights."
            raise UserError(problem, f"Keep layer {place} there.")
    whole.set_submodule(name, torch.nn.ModuleList(stack[layer] for layer in layers))
    return with_weights(type(whole), config, seed, whole.state_dict(), dict(whole.named_parameters()))
