"""`[CLS] source [SEP] target [SEP]`: every position sees the source, and the target is predicted left to right."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pretrain.data.store.corpus import Corpus
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective, Prediction
from pretrain.objectives.texts.records import RecordTexts
from pretrain.objectives.texts.windows import Text, Texts
from pretrain.storage.cache import Cache


class PrefixLM(Objective):
    terms = ("lm",)
    shortest = 5
    needs_column = "target"
    reads_any_examples = False
    length_change = 0

    @property
    def label_share(self) -> float:
        return 1.0

    def bind(self, model: PackedModel) -> None:
        if not model.is_packed:
            raise self.refusal("a family that can be packed, to give it its mask", "Use BERT, RoBERTa or ModernBERT.")

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return RecordTexts(self, corpus, is_one_sequence=True)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        if text.target is not None:  # ready-made: a label or 0 for each position
            positions = np.flatnonzero(text.target)
            return Example(text.ids, {"lm": Targets(positions, text.target[positions])}, text.second_segment)
        positions = np.arange((text.second_segment or len(text.ids)) - 1, len(text.ids) - 1)
        return Example(text.ids, {"lm": Targets(positions, text.ids[positions + 1])}, text.second_segment)

    def longest_text(self) -> Text:
        return replace(super().longest_text(), second_segment=2)

    def predict(self, model: PackedModel, batch: PackedBatch) -> Mapping[str, Prediction]:
        return super().predict(model, batch.with_causal_second_segments())
