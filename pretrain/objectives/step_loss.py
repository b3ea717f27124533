"""Gradient caching (Gao et al., 2021), for a loss that needs the outputs of all micro-batches on all ranks.

A pass without gradients records the outputs. Every rank then computes the loss on all of them, and keeps its gradient
for the local ones. The real passes, which must draw the same dropout masks, backpropagate those gradients.
"""

import itertools

import numpy as np
import torch

from pretrain.distributed import Ranks
from pretrain.models.batch import concatenate
from pretrain.objectives.base import Objective


class StepLoss:
    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        self._objective, self._ranks = objective, ranks
        self._recorded: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {term: [] for term in objective.step_terms}
        self._gradients: dict[str, list[torch.Tensor]] = {}

    def record(self, term: str, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self._recorded[term].append((outputs.float(), labels))
        return outputs.new_zeros((), dtype=torch.float32)

    def compute(self) -> torch.Tensor:
        """What to add to each term's summed loss. That is later summed over ranks, so only the first rank gets it."""
        losses = torch.zeros(len(self._objective.terms), device=self._ranks.device)
        for term, recorded in self._recorded.items():
            local = [outputs for outputs, _ in recorded]
            by_rank: list[list[np.ndarray]] = self._ranks.gather([labels.cpu().numpy() for _, labels in recorded])
            labels = concatenate(list(itertools.chain(*by_rank))).to(losses.device)
            start = sum(map(len, itertools.chain(*by_rank[: self._ranks.rank])))
            rows = slice(start, start + sum(map(len, local)))
            # Ranks hold different numbers of rows, which a sum of zero-padded tensors allows and all_gather does not.
            outputs = local[0].new_zeros(len(labels), *local[0].shape[1:])
            outputs[rows] = torch.cat(local)
            outputs = self._ranks.sum_on_device(outputs).requires_grad_()
            loss = self._objective.summed_loss(term, outputs, labels)
            losses[self._objective.terms.index(term)] = loss.detach()
            if torch.is_grad_enabled():
                # A non-finite loss makes the gradients NaN, so that the step is skipped.
                gradient = torch.autograd.grad(loss, outputs)[0][rows] + 0 * loss.detach()
                self._gradients[term] = list(gradient.split(list(map(len, local))))
        return losses * self._ranks.is_main

    def replay(self, term: str, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Zero, with the cached gradient for the next micro-batch's outputs."""
        surrogate = (outputs.float() * self._gradients[term].pop(0)).sum()
        return surrogate - surrogate.detach()
