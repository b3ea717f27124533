"""A group's gates, and multiplying compactors into a weight.

A compactor is a square matrix with a row for each channel, at first the identity. Each row counts times its channel's
gate: 1 for a kept channel, less for a marked one, 0 for a removed one.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch.nn import functional

from pretrain.compress.layout import Group

INPUT, OUTPUT = "input_compactor", "output_compactor"
"""The parameters' names, beside `weight` and `bias`."""


@dataclass
class Channels:
    """The channels that are still computed. The modules of a group share one of these."""

    index: torch.Tensor | None = None
    """None for all."""
    gates: torch.Tensor | None = None
    """Of those channels. None if all are 1."""

    def set_gates(self, gates: torch.Tensor, group: Group, device: torch.device | str = "cpu", align: int = 1) -> Self:
        """Some removed channels may be computed as zeros, so that each block has a multiple of `align`."""
        is_open = (gates > 0).view(group.blocks, -1)
        count = int(is_open[0].sum())
        count += -count % align if group.unit == 1 else 0
        chosen = is_open.byte().argsort(descending=True, stable=True)[:, :count].sort().values
        index = (chosen + is_open.shape[1] * torch.arange(group.blocks)[:, None]).flatten()
        self.index = None if len(index) == group.size else index.to(device)
        self.gates = None if (gates[index] == 1).all() else gates[index].float().to(device)
        return self

    def rows_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The gated rows of a compactor, or entries of a vector."""
        rows = tensor if self.index is None else tensor.index_select(0, self.index)
        return rows if self.gates is None else rows * self.gates.to(rows.dtype).view(-1, *[1] * (rows.dim() - 1))


def fold(
    weight: torch.Tensor, bias: torch.Tensor, inputs: torch.Tensor, outputs: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The one linear layer that does the work of a wide one between the rows of its two compactors."""
    if outputs is None:
        return functional.linear(weight, inputs), bias
    if weight.shape[0] > weight.shape[1]:  # the smaller compactor goes first, which is less work
        return outputs @ functional.linear(weight, inputs), functional.linear(bias, outputs)
    return functional.linear(outputs @ weight, inputs), functional.linear(bias, outputs)
