"""Gradient caching (Gao et al., 2021), for a loss that needs the outputs of all micro-batches on all ranks.

The outputs are recorded first, without gradients. The ranks then divide the loss on all of them, and each keeps the
gradient for its own. The real passes, which must draw the same dropout masks, backpropagate those gradients. One
micro-batch needs no first pass, since the loss can be computed between its forward and its backward pass.
"""

from typing import Any

import torch

from pretrain.distributed import Ranks
from pretrain.models.batch import PackedBatch, concatenate
from pretrain.objectives.base import Objective
from pretrain.objectives.scoring import LossFunction


class StepLoss:
    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        self._objective, self._ranks = objective, ranks
        self._recorded: dict[str, dict[int, tuple[torch.Tensor, torch.Tensor]]] = {t: {} for t in objective.step_terms}
        self._gradients: dict[str, dict[int, torch.Tensor]] = {term: {} for term in objective.step_terms}

    def of(self, number: int, batch: PackedBatch) -> LossFunction:
        """The loss for a forward pass of this micro-batch. It is zero, and has its gradient once that is computed."""

        def stand_in(term: str, outputs: torch.Tensor, _labels: torch.Tensor) -> torch.Tensor:
            if term in self._recorded:
                self._recorded[term][number] = outputs.detach().float(), self._objective.step_labels(term, batch)
            return _CachedGradient.apply(outputs, self._gradients[term], number)

        return stand_in

    def compute(self) -> torch.Tensor:
        """[2, terms]: this rank's part of each term's summed loss and correct predictions. Every rank calls this."""
        terms = self._objective.terms
        totals = torch.zeros(2, len(terms), dtype=torch.float64, device=self._ranks.device)
        for term in self._objective.step_terms:
            self._add(term, self._recorded.pop(term), totals[:, terms.index(term)])
        return totals

    def _add(self, term: str, recorded: dict[int, tuple[torch.Tensor, torch.Tensor]], totals: torch.Tensor) -> None:
        ranks, numbers = self._ranks, sorted(recorded)
        local = [recorded[number][0] for number in numbers]
        by_rank = ranks.gather(concatenate([recorded[number][1].numpy() for number in numbers]).numpy())
        labels, start = concatenate(by_rank), sum(map(len, by_rank[: ranks.rank]))
        own = slice(start, start + len(by_rank[ranks.rank]))
        # Ranks hold different numbers of rows, which a sum of zero-padded tensors allows and all_gather does not.
        outputs = local[0].new_zeros(len(labels), *local[0].shape[1:])
        outputs[own] = torch.cat(local)
        outputs = ranks.sum_on_device(outputs).requires_grad_()
        gradient = torch.zeros_like(outputs)
        for loss, correct in self._objective.step_losses(term, outputs, labels, own):
            totals += torch.stack([loss, correct.to(loss.dtype)]).detach()
            if torch.is_grad_enabled():
                gradient += torch.autograd.grad(loss, outputs)[0]
        if torch.is_grad_enabled():
            # A non-finite loss makes the gradients NaN on every rank, so that the step is skipped.
            gradient = ranks.sum_on_device(gradient.add_(0 * totals[0]))[own].clone()
            self._gradients[term].update(zip(numbers, gradient.split(list(map(len, local))), strict=True))


class _CachedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: torch.Tensor, gradients: dict[int, torch.Tensor], number: int) -> torch.Tensor:
        ctx.gradients, ctx.number = gradients, number
        return outputs.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradients[0] * ctx.gradients.pop(ctx.number), None, None


def summed_outputs(_term: str, outputs: torch.Tensor, _labels: torch.Tensor) -> torch.Tensor:
    """For sizing micro-batches. Their passes take the same memory with it as with cached gradients."""
    return outputs.float().sum()
