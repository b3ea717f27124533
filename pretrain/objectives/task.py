"""An objective that learns the labels of a file, and is judged by more than its loss."""

from collections.abc import Sequence, Set
from typing import ClassVar, Literal

import numpy as np
import torch
import transformers

from pretrain.data.store.labels import number_classes
from pretrain.models.batch import Example
from pretrain.objectives.base import Objective


class Task(Objective):
    shortest = 5
    needs_column = "label"
    label_kind: ClassVar[Literal["class", "number", "tags"]] = "class"
    reads_any_examples = False
    length_change = 0
    headline: ClassVar[str] = "accuracy"
    """The figure by which one model is better than another."""
    known_labels: Set[str] = frozenset()
    """Those that a held-out file may have."""
    _inherited: Sequence[str] = ()
    """The classes of the model that training starts from."""

    def learn_labels(self, names: Set[str], place: str) -> None:
        """`names` are those of the training data, which `place` names."""
        self.classes, self.known_labels = number_classes(names, place), names
        if set(self._inherited) == names and len(self._inherited) == len(names):  # its head fits, in its own order
            self.classes = {name: number for number, name in enumerate(self._inherited)}

    def adopt_labels(self, config: transformers.PreTrainedConfig) -> None:
        """Those of a model that has been trained. A file may also give them by their ids, unless they are numbers."""
        self.classes = {name: number for number, name in sorted(config.id2label.items())}
        ids = () if any(map(str.isdecimal, self.classes)) else map(str, self.classes.values())
        self.known_labels = {*self.classes, *ids}

    def label_id(self, name: str) -> int:
        return self.classes[name] if name in self.classes else int(name)

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        if not self.classes:
            self._inherited = [name for _, name in sorted((config.id2label or {}).items())]
            return
        config.id2label, config.label2id = dict(enumerate(self.classes)), dict(self.classes)
        config.problem_type = None  # the model may have been one for regression

    def guesses(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(-1)

    def figures(self, examples: Sequence[Example], guesses: np.ndarray) -> dict[str, float]:
        """There is a guess for each of the examples' labels, in their order."""
        raise NotImplementedError

    def labels_of(self, examples: Sequence[Example]) -> np.ndarray:
        return np.concatenate([example.targets[self.terms[0]].labels for example in examples], dtype=np.int64)
