"""A model and its objective as the one module that the engine runs."""

from collections.abc import Callable

import torch

from pretrain.models.batch import PackedBatch
from pretrain.models.optimized.filler import with_filler_labels
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective
from pretrain.objectives.cross_entropy import count_hits

LossFunction = Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor]


class ModelWithLoss(torch.nn.Module):
    def __init__(self, model: PackedModel, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(
        self, batch: PackedBatch, count_correct: bool, step_loss: LossFunction | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each term, the summed loss and, on request, the number of correct predictions: NaN if it has no classes.

        `step_loss` replaces the loss of the objective's `step_terms`. Without it, they see only this micro-batch.
        """
        objective, losses, correct = self.objective, [], []
        if "filler" in self.model.optimizations and (term := objective.filled_term):
            batch = with_filler_labels(batch, term)
        predictions = objective.head.predict(self.model, batch)
        for term in objective.terms:
            predicted, spans_step = predictions[term], term in objective.step_terms
            logits, labels = predicted if isinstance(predicted, tuple) else (predicted, batch.targets[term].labels)
            losses.append((step_loss if step_loss and spans_step else objective.summed_loss)(term, logits, labels))
            if spans_step:
                correct.append(losses[-1].new_zeros(()))  # they are counted with the loss, over the whole step
            elif labels.is_floating_point() or labels.dim() > 1:
                correct.append(losses[-1].new_full((), torch.nan))
            else:
                correct.append(count_hits(logits.detach(), labels) if count_correct else labels.new_zeros(()))
        return torch.stack(losses), torch.stack(correct)
