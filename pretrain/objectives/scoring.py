"""A model and its objective as the one module that the engine runs."""

import torch

from pretrain.models.batch import PackedBatch
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective
from pretrain.objectives.cross_entropy import count_hits


class ModelWithLoss(torch.nn.Module):
    def __init__(self, model: PackedModel, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: PackedBatch, count_correct: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """For each term, the summed loss and, if asked for, the number of right predictions."""
        predictions = self.objective.predict(self.model, batch)
        count_correct = count_correct and self.objective.label_kind != "number"
        losses, correct = [], []
        for term in self.objective.terms:
            predicted = predictions[term]
            logits, labels = predicted if isinstance(predicted, tuple) else (predicted, batch.targets[term].labels)
            losses.append(self.objective.summed_loss(term, logits, labels))
            correct.append(count_hits(logits.detach(), labels) if count_correct else labels.new_zeros(()))
        return torch.stack(losses), torch.stack(correct)
