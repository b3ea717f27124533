"""Classifying a text or a pair, alone or together with masked LM."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from pretrain.models.batch import Example, PackedBatch
from pretrain.models.exporting import save_weights, take_extra
from pretrain.models.packed import PackedModel
from pretrain.objectives.head import Head, Predictions, per_sequence
from pretrain.objectives.task import Task
from pretrain.objectives.task_metrics import class_metrics
from pretrain.objectives.texts.base import Text
from pretrain.objectives.texts.records import RecordTexts

_HEAD_FILE = "classifier.safetensors"


class _SequenceHead(Head):
    models = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    description = "an encoder with a classifier"

    def predict(self, model: PackedModel, batch: PackedBatch) -> Predictions:
        return {term: per_sequence(model(batch, None).logits, batch, term) for term in self.terms}


class Classification(Task):
    texts_class = RecordTexts
    head_class: ClassVar[type[Head]] = _SequenceHead
    terms: ClassVar[tuple[str, ...]] = ("cls",)
    has_record_classes = True

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        return Example(text.ids, {self.terms[0]: text.label_targets()}, text.second_segment)

    def metrics(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float]:
        return class_metrics(self.labels_of(examples), predictions, list(self.classes))


class _MaskedLMWithClassifier(Head):
    """No stock class has both heads, so the model is a masked LM and the classifier is saved beside it."""

    def extra_modules(self, model: transformers.PreTrainedModel, source: str | None) -> Mapping[str, torch.nn.Module]:
        width, classes = model.config.hidden_size, model.config.num_labels
        layers = {"dense": torch.nn.Linear(width, width), "tanh": torch.nn.Tanh()}
        head = torch.nn.Sequential(OrderedDict(layers, output=torch.nn.Linear(width, classes)))
        if source and (file := Path(source, _HEAD_FILE)).exists():
            stored = load_file(file)
            if stored["output.weight"].shape == (classes, width):
                head.load_state_dict(stored)
        return {"classifier": head}

    def export_extras(self, folder: Path, weights: dict[str, torch.Tensor], tokenizer: object) -> None:
        save_weights(take_extra(weights, "classifier"), folder / _HEAD_FILE)

    def predict(self, model: PackedModel, batch: PackedBatch) -> Predictions:
        output = model(batch, batch.targets["mlm"].positions)
        classes = model.extra("classifier")(output.first_states())
        return {"mlm": output.logits.squeeze(0), "cls": per_sequence(classes, batch, "cls")}


class ClassificationAndMaskedLM(Classification):
    needs = replace(Classification.needs, mask_token=True)
    head_class = _MaskedLMWithClassifier
    terms = ("mlm", "cls")
    masks_tokens = True

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        input_ids, masked = self.mask(text, rng)
        return Example(input_ids, {"mlm": masked, "cls": text.label_targets()}, text.second_segment)
