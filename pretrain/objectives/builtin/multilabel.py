"""Giving a text or a pair any number of classes, each by its own binary cross-entropy."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers
from torch.nn import functional

from pretrain.data.readers.base import WORD_BREAK
from pretrain.data.readers.columns import listed
from pretrain.data.store.labels import Labels
from pretrain.errors import DataSettingNeeded
from pretrain.models.batch import Example, Targets
from pretrain.objectives.builtin.cls import Classification
from pretrain.objectives.needs import DataNeeds
from pretrain.objectives.task_metrics import multilabel_metrics
from pretrain.objectives.texts.base import Text

PROBLEM_TYPE = "multi_label_classification"
_DEFAULT_OUTPUTS = 2
"""Those of a config without classes, as when a run is planned without its data."""


class MultiLabel(Classification):
    """A text's label has a bit for each class."""

    needs = DataNeeds(min_length=5, column="label", label_kind="classes")
    terms = ("multilabel",)
    main_metric = "micro_f1"

    def check_head(self) -> None:
        if self._problem_type != PROBLEM_TYPE:
            raise self._other_head("any number of classes")

    def check_variety(self, labels: Labels) -> None:
        """One class is enough, since a record may lack it."""
        if not labels.found:
            problem = f"No record of {labels.source} has a class, so there is nothing to learn."
            raise DataSettingNeeded(problem, "Add records with classes, or check data.label_column.")

    def accept_labels(self, labels: Labels) -> None:
        """Without its column, a class would count as one that no record has."""
        super().accept_labels(labels)
        if 0 < len(labels.declared) < len(self.classes):
            missing = [name for name in self.classes if name not in labels.declared]
            problem = f"{labels.source} does not say which records have the class {listed(missing)}."
            raise DataSettingNeeded(problem, "Give it all the classes, such as in a column of 0 and 1 for each.")

    def class_ids(self, label: str) -> list[int]:
        return sorted({self._ids[name] for name in label.split(WORD_BREAK) if name})

    def label_value(self, name: str) -> float:
        return sum(1 << number for number in self.class_ids(name))

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        super().configure(config)
        config.problem_type = PROBLEM_TYPE

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        count = len(self.classes) or _DEFAULT_OUTPUTS
        packed = np.frombuffer(int(text.label or 0).to_bytes(count // 8 + 1, "little"), np.uint8)
        flags = np.unpackbits(packed, count=count, bitorder="little").astype(np.float32)
        return Example(text.ids, {self.terms[0]: Targets(np.array([0]), flags[None])}, text.second_segment)

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """A record's loss is the mean over the classes, as in transformers."""
        flags = labels.float().reshape(logits.shape)  # a filler has no rows, and may have no columns
        return functional.binary_cross_entropy_with_logits(logits.float(), flags, reduction="sum") / logits.shape[1]

    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        """The classes with a probability above one half."""
        return logits > 0

    def metrics(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float]:
        return multilabel_metrics(self.labels_of(examples) > 0, predictions)
