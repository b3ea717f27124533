"""Predicting a number for a text or a pair, by its squared error."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers
from torch.nn import functional

from pretrain.data.store.labels import Labels
from pretrain.errors import UserError
from pretrain.models.batch import Example
from pretrain.objectives.builtin.cls import Classification
from pretrain.objectives.classes import refuse_constant
from pretrain.objectives.needs import DataNeeds
from pretrain.objectives.task_metrics import regression_metrics


class Regression(Classification):
    needs = DataNeeds(min_length=5, column="label", label_kind="number")
    terms = ("regression",)
    has_record_classes = False
    main_metric = "spearman"

    def adopt_labels(self) -> None:
        if self._problem_type not in (None, "regression") or (self._problem_type and len(self._inherited) > 1):
            raise self._other_head("one number")

    def learn_labels(self, labels: Labels) -> None:
        refuse_constant(len(labels.found), labels)

    def accept_labels(self, labels: Labels) -> None:
        """Any number is a valid label."""

    def label_value(self, name: str) -> float:
        try:
            return float(name)
        except ValueError:
            raise UserError("A label is not a number.", "Prepare the table with this objective.") from None

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        config.id2label, config.label2id, config.problem_type = {0: "score"}, {"score": 0}, "regression"

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(self.predictions(logits), labels.float(), reduction="sum")

    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[:, 0].float()

    def metrics(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float]:
        return regression_metrics(self.labels_of(examples), predictions)
