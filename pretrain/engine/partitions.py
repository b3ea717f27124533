"""Where each parameter's fp32 values lie on this rank, whichever ZeRO stage holds them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pretrain.distributed import Ranks


@dataclass(frozen=True)
class ParameterSpan:
    """`count` values of a flattened parameter, from `start`, which lie at `offset` in a slab. It may be empty."""

    name: str
    shape: tuple[int, ...]
    start: int
    offset: int
    count: int

    @property
    def whole_count(self) -> int:
        return math.prod(self.shape)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(-1).narrow(0, self.offset, self.count)


@dataclass(frozen=True)
class FlatPartition:
    """A tensor that the optimizer updates: a parameter on stage 0, else this rank's flat part of a group."""

    tensor: torch.Tensor
    pieces: list[ParameterSpan]


Catalogue = Mapping[torch.Tensor, tuple[str, tuple[int, ...]]]
"""Each parameter's name and shape, noted before ZeRO-3 empties it."""


def find_partitions(optimizer: Any, stage: int, catalogue: Catalogue, ranks: Ranks) -> list[FlatPartition]:
    if stage == 0:
        return [FlatPartition(p, [ParameterSpan(*catalogue[p], 0, 0, p.numel())]) for p in catalogue]
    if stage == 3:
        flats, groups = optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups
    elif hasattr(optimizer, "bf16_groups"):
        flats, groups = optimizer.fp32_groups_flat_partition, optimizer.bf16_groups
    else:
        flats, groups = optimizer.single_partition_of_fp32_groups, optimizer.bit16_groups

    def piece(parameter: Any) -> ParameterSpan:
        name, shape = catalogue[parameter]
        if stage == 3:
            _, offset, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
            start = min(ranks.rank * size, math.prod(shape))
            return ParameterSpan(name, shape, start, offset, min(size, math.prod(shape) - start))
        if parameter._hp_mapping is None:
            return ParameterSpan(name, shape, 0, 0, 0)
        own, flat = parameter._hp_mapping.lp_fragment_address, parameter._hp_mapping.hp_fragment_address
        return ParameterSpan(name, shape, int(own.start), int(flat.start), int(flat.numel))

    return [
        FlatPartition(flat, [piece(parameter) for parameter in group])
        for flat, group in zip(flats, groups, strict=True)
    ]


@torch.no_grad()
def refresh_model(optimizer: Any, stage: int) -> None:
    """Copy the slabs into the weights that the model computes with, which would otherwise lag by a step."""
    if stage == 3:
        optimizer.checkpoint_event_prologue()
        for index in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(index)
        optimizer.checkpoint_event_epilogue()
    elif stage:
        optimizer.update_lp_params()
