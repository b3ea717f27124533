"""Where each parameter's fp32 values are on this rank, for each ZeRO stage."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pretrain.distributed import Ranks
from pretrain.engine.deepspeed_internals import locate, master_partitions


@dataclass(frozen=True)
class ParameterSpan:
    """`count` values of a flattened parameter, from `start`, stored at `offset` in a partition. It may be empty."""

    name: str
    shape: tuple[int, ...]
    start: int
    offset: int
    count: int

    @property
    def full_size(self) -> int:
        return math.prod(self.shape)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(-1).narrow(0, self.offset, self.count)


@dataclass(frozen=True)
class FlatPartition:
    """A tensor that the optimizer updates: a parameter on stage 0, else this rank's flat shard of a parameter group."""

    tensor: torch.Tensor
    spans: list[ParameterSpan]


Catalogue = Mapping[torch.Tensor, tuple[str, tuple[int, ...]]]
"""Each parameter's name and shape, recorded before ZeRO-3 empties it."""


def find_partitions(optimizer: Any, stage: int, named_shapes: Catalogue, ranks: Ranks) -> list[FlatPartition]:
    if stage == 0:
        return [FlatPartition(p, [ParameterSpan(*named_shapes[p], 0, 0, p.numel())]) for p in named_shapes]

    def span(parameter: torch.Tensor) -> ParameterSpan:
        name, shape = named_shapes[parameter]
        return ParameterSpan(name, shape, *locate(optimizer, stage, parameter, math.prod(shape), ranks.rank))

    return [FlatPartition(flat, list(map(span, group))) for flat, group in master_partitions(optimizer, stage)]
