"""An objective that learns the labels of a file, and has metrics beside its loss."""

from collections.abc import Sequence, Set

import numpy as np
import torch
import transformers

from pretrain.data.store.labels import number_classes
from pretrain.models.batch import Example, concatenate
from pretrain.objectives.base import Objective
from pretrain.objectives.needs import DataNeeds


class Task(Objective):
    needs = DataNeeds(min_length=5, column="label", label_kind="class")
    length_change = 0
    main_metric = "accuracy"
    """The metric that ranks models."""
    known_labels: Set[str] = frozenset()
    """The labels that a validation set may have."""
    _inherited: Sequence[str] = ()
    """The classes of the model that training starts from."""

    def learn_labels(self, names: Set[str], source: str) -> None:
        """`names` are the labels of the training data, and `source` names that data in messages."""
        self.classes, self.known_labels = number_classes(names, source), names
        if set(self._inherited) == names and len(self._inherited) == len(names):  # its head fits, so keep its order
            self.classes = {name: number for number, name in enumerate(self._inherited)}

    def adopt_labels(self, config: transformers.PreTrainedConfig) -> None:
        """Use a trained model's classes. A file may also give them by their ids, unless they are numbers."""
        self.classes = {name: number for number, name in sorted(config.id2label.items())}
        ids = () if any(map(str.isdecimal, self.classes)) else map(str, self.classes.values())
        self.known_labels = {*self.classes, *ids}

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        if not self.classes:
            self._inherited = [name for _, name in sorted((config.id2label or {}).items())]
            return
        config.id2label, config.label2id = dict(enumerate(self.classes)), dict(self.classes)
        config.problem_type = None  # the model may have been one for regression

    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(-1)

    def metrics(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float]:
        """There is a prediction for each of the examples' labels, in the same order."""
        raise NotImplementedError

    def labels_of(self, examples: Sequence[Example]) -> np.ndarray:
        return concatenate([example.targets[self.terms[0]].labels for example in examples]).numpy()
