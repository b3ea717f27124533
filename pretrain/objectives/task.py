"""An objective that learns the labels of a file, and has metrics beside its loss."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import transformers

from pretrain.data.readers.base import WORD_BREAK
from pretrain.data.readers.columns import listed
from pretrain.data.store.labels import Labels
from pretrain.errors import UserError
from pretrain.models.batch import Example, concatenate
from pretrain.objectives.base import Objective
from pretrain.objectives.classes import are_numbers, find_classes, folded, match_labels, refuse_constant, refuse_unclear
from pretrain.objectives.needs import DataNeeds


class Task(Objective):
    needs = DataNeeds(min_length=5, column="label", label_kind="class")
    length_change: int | None = 0
    main_metric = "accuracy"
    """The metric that ranks models."""
    has_record_classes: ClassVar[bool] = False
    """Whether classes belong to whole records, so that `class_ids` has a meaning."""
    class_names: Sequence[str] = ()
    """As `data.class_names` lists them."""
    _inherited: Sequence[str] = ()
    """The classes of the model that training starts from."""
    _problem_type: str | None = None
    """What that model's head was trained for, if its config says so."""
    _numbering: Sequence[str] = ()
    """The classes that a file's integers stand for, where those are known."""
    _ids: Mapping[str, int] = {}
    """The id of each label, as the data spells it."""

    @classmethod
    def score(cls, metrics: Mapping[str, float]) -> float:
        """The main metric, or the accuracy where the labels have no such metric."""
        return metrics[cls.main_metric if cls.main_metric in metrics else "accuracy"]

    def inherit(self, fields: Mapping[str, Any]) -> None:
        """Take note of the head in the config of the model or checkpoint that the run starts from."""
        names = {int(number): str(name) for number, name in (fields.get("id2label") or {}).items()}
        self._inherited, self._problem_type = [names[number] for number in sorted(names)], fields.get("problem_type")

    def adopt_labels(self) -> None:
        """Use the classes of the trained model as they are, to score it or to resume its run."""
        self.check_head()
        if len(set(self._inherited)) < len(self._inherited):
            raise UserError("The model's config gives two classes one name.", "Fix its id2label.")
        self._use_classes(self._inherited)
        self._numbering = self.class_names or self._inherited

    def check_head(self) -> None:
        if self._problem_type not in (None, "single_label_classification") or len(self._inherited) < 2:
            raise self._other_head("one of several classes")

    def learn_labels(self, labels: Labels) -> None:
        """Find the classes in the labels of the training data, unless a trained model's were adopted."""
        if self.classes:
            return self.accept_labels(labels)
        names = self.class_names or find_classes(labels)
        self._numbering = names if self.class_names or labels.declared else ()
        if not self.class_names:
            self.check_classes([name for name in names if name in labels.found], labels)
        if not self._numbering and (rows := self._inherited_rows(names)):  # its head fits, so keep its order
            names = [name for _, name in sorted(zip(rows, names, strict=True))]
        self._use_classes(names)
        self.accept_labels(labels)
        self.check_variety(labels)

    def check_variety(self, labels: Labels) -> None:
        refuse_constant(len(set(self._ids.values())), labels)

    def check_classes(self, names: Sequence[str], labels: Labels) -> None:
        if not labels.declared:
            refuse_unclear(names, labels.source, are_tags=self.needs.label_kind == "tags")

    def accept_labels(self, labels: Labels) -> None:
        """Each must be one of the classes."""
        ids = match_labels(labels, list(self.classes), self._numbering, bool(self.class_names))
        changed = sorted(name for name, number in ids.items() if self._ids.get(name, number) != number)
        if clashing := [name for name in changed if are_numbers([name])]:  # one file's id is another's name
            problem = f"In {labels.source}, the label {listed(clashing)} is another class than in the other files."
            raise UserError(problem, "Number the classes alike in all the files.")
        self._ids = ids | dict(self._ids)

    def label_value(self, name: str) -> float:
        if WORD_BREAK in name:
            raise UserError(
                "A record has several classes.", "Prepare the table with this objective, or use multilabel."
            )
        return self._ids[name] if name in self._ids else super().label_value(name)

    def class_ids(self, label: str) -> list[int]:
        """The classes of a record with this label."""
        return [int(self.label_value(label))]

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        if self.classes:
            config.id2label, config.label2id = dict(enumerate(self.classes)), dict(self.classes)
            config.problem_type = None  # the model may have been one for regression

    @torch.no_grad()
    def fit_head(self, model: transformers.PreTrainedModel) -> None:
        """Loading keeps any head of the right size. Put its rows in the classes' order, or start it afresh."""
        if not self.classes or len(self.classes) != len(self._inherited):
            return
        layers = [one for one in model.modules() if isinstance(one, torch.nn.Linear)]
        output = [one for one in layers if one.out_features == len(self.classes)][-1]
        rows = self._inherited_rows(list(self.classes))
        for parameter in output.parameters():
            parameter.copy_(parameter[rows] if rows else torch.zeros_like(parameter))
        if not rows:
            output.weight.normal_(0, getattr(model.config, "initializer_range", 0.02))

    def predictions(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(-1)

    def metrics(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float]:
        """There is a prediction for each of the examples' labels, in the same order."""
        raise NotImplementedError

    def labels_of(self, examples: Sequence[Example]) -> np.ndarray:
        return concatenate([example.targets[self.terms[0]].labels for example in examples]).numpy()

    def _use_classes(self, names: Sequence[str]) -> None:
        self.classes = {name: number for number, name in enumerate(names)}

    def _inherited_rows(self, names: Sequence[str]) -> list[int]:
        """For each class, its row in the starting model's head. Empty unless that has just these classes."""
        exact = {name: row for row, name in enumerate(self._inherited)}
        similar = {folded(name): row for name, row in exact.items()}
        rows = [exact.get(name, similar.get(folded(name), -1)) for name in names]
        return rows if sorted(rows) == list(range(len(self._inherited))) else []

    def _other_head(self, predicted: str) -> UserError:
        kind = self._problem_type or ("regression" if len(self._inherited) == 1 else "classification")
        return UserError(
            f"The model's head is for {kind}, with the outputs {listed(self._inherited)}, "
            f"but objective.name: {self.config.name} predicts {predicted}.",
            "cls and tagging score one class, multilabel several, and regression one number. None scores other heads.",
        )
