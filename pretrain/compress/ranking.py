"""Choosing the channels to remove. Both measures give each group a score for each of its channels."""

from collections import defaultdict

import torch

from pretrain.compress.channels import INPUT
from pretrain.compress.layout import RESIDUAL, Group, Layout
from pretrain.compress.merging import Tensors, fold_all


def sensitivities(layout: Layout, weights: Tensors, moments: Tensors) -> dict[str, torch.Tensor]:
    """How much the loss would rise without a channel's compactor rows, as in Optimal Brain Damage.

    The compactors' mean squared gradients, which Adam keeps anyway, stand in for the curvature.
    """
    found: dict[str, torch.Tensor] = {}
    for name, moment in moments.items():
        reads, writes = layout.sides(name.rpartition(".")[0]) or (None, None)
        group = str(reads if name.endswith(INPUT) else writes)
        found[group] = found.get(group, 0) + (moment * weights[name].square()).sum(1)
    return found


def magnitudes(layout: Layout, weights: Tensors, gates: Tensors) -> dict[str, torch.Tensor]:
    """The squared norms of a channel's rows and columns, with the compactors in them. Each matrix has one vote."""
    squares = defaultdict(list)
    for name, tensor in fold_all(layout, weights, gates).items():
        if tensor.dim() == 2:
            reads, writes = layout.sides(name.removesuffix(".weight")) or (RESIDUAL, None)
            squares[reads].append(tensor.square().sum(0))
            if writes:
                squares[writes].append(tensor.square().sum(1))
    found = {name: torch.zeros(len(values)) for name, values in gates.items()}
    for name, values in gates.items():
        found[name][values > 0] = torch.stack([votes / (votes.mean() + 1e-30) for votes in squares[name]]).mean(0)
    return found


def weakest(scores: torch.Tensor, group: Group, count: int) -> torch.Tensor:
    """A mask of the `count` lowest-scoring channels. Ties go to the first."""
    units = scores.view(group.blocks, -1, group.unit).mean(-1)
    chosen = units.argsort(stable=True)[:, : count // (group.blocks * group.unit)]
    return torch.zeros_like(units, dtype=torch.bool).scatter_(1, chosen, True).repeat_interleave(group.unit)
