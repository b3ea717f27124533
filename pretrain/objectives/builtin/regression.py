"""Predicting a number for a text or a pair, by its squared error."""

from collections.abc import Sequence, Set

import numpy as np
import torch
import transformers
from torch.nn import functional

from pretrain.data.store.labels import refuse_constant
from pretrain.errors import UserError
from pretrain.models.batch import Example
from pretrain.objectives.builtin.cls import Classification
from pretrain.objectives.task_metrics import number_figures


class Regression(Classification):
    """A batch's labels are whole numbers, so each value travels as the bits of its float64."""

    terms = ("regression",)
    label_kind = "number"
    headline = "spearman"

    def learn_labels(self, names: Set[str], place: str) -> None:
        refuse_constant(names, place)

    def adopt_labels(self, config: transformers.PreTrainedConfig) -> None:
        """Any number will do."""

    def label_id(self, name: str) -> int:
        try:
            return int(np.float64(name).view(np.int64))
        except ValueError:
            raise UserError(f"The label {name!r} is not a number.", "Prepare the table with this objective.") from None

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        config.id2label, config.label2id, config.problem_type = {0: "score"}, {"score": 0}, "regression"

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(self.guesses(logits), labels.view(torch.float64).float(), reduction="sum")

    def guesses(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[:, 0].float()

    def figures(self, examples: Sequence[Example], guesses: np.ndarray) -> dict[str, float]:
        return number_figures(self.labels_of(examples).view(np.float64), guesses)
