"""Classifying a text or a pair, alone or beside masked LM."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from pretrain.data.store.corpus import Corpus
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.exporting import save_weights, take_extra
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective, Prediction, encoder_class, per_sequence, sequence_label
from pretrain.objectives.task import Task
from pretrain.objectives.task_metrics import class_figures
from pretrain.objectives.texts.records import RecordTexts
from pretrain.objectives.texts.windows import Text, Texts
from pretrain.storage.cache import Cache

_HEAD_FILE = "classifier.safetensors"


class Classification(Task):
    terms: ClassVar[tuple[str, ...]] = ("cls",)

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        return encoder_class(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, config, "a classifier")

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return RecordTexts(self, corpus, is_one_sequence=True)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        return Example(text.ids, {self.terms[0]: sequence_label(text.label)}, text.second_segment)

    def predict(self, model: PackedModel, batch: PackedBatch) -> Mapping[str, Prediction]:
        return {term: per_sequence(model(batch, None).logits, batch.targets[term]) for term in self.terms}

    def figures(self, examples: Sequence[Example], guesses: np.ndarray) -> dict[str, float]:
        return class_figures(self.labels_of(examples), guesses, len(self.classes))


class ClassificationAndMaskedLM(Classification):
    """No stock class has both heads. So the model is a masked LM, and the classifier lies beside it."""

    terms = ("mlm", "cls")
    needs_mask_token = True

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        return Objective.model_class(config)

    def extra_modules(self, model: transformers.PreTrainedModel, source: str | None) -> Mapping[str, torch.nn.Module]:
        width, classes = model.config.hidden_size, len(self.classes) or 2  # a plan may not know them
        layers = {"dense": torch.nn.Linear(width, width), "tanh": torch.nn.Tanh()}
        head = torch.nn.Sequential(OrderedDict(layers, output=torch.nn.Linear(width, classes)))
        if source and (file := Path(source, _HEAD_FILE)).exists():
            stored = load_file(file)
            if stored["output.weight"].shape == (classes, width):
                head.load_state_dict(stored)
        return {"classifier": head}

    def export_extras(self, folder: Path, weights: dict[str, torch.Tensor], tokenizer: object) -> None:
        save_weights(take_extra(weights, "classifier"), folder / _HEAD_FILE)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        input_ids, masked = self.mask(text, rng)
        return Example(input_ids, {"mlm": masked, "cls": sequence_label(text.label)}, text.second_segment)

    def predict(self, model: PackedModel, batch: PackedBatch) -> Mapping[str, Prediction]:
        output = model(batch, batch.targets["mlm"].positions)
        classes = model.extra("classifier")(output.first_states())
        return {"mlm": output.logits.squeeze(0), "cls": per_sequence(classes, batch.targets["cls"])}
