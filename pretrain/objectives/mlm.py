"""Masked language modelling on windows of a document: `[CLS] window [SEP]`."""

import numpy as np
import torch
import transformers

from pretrain.data.corpus import Corpus, Span
from pretrain.data.cuts import Windows
from pretrain.data.order import derive_seed
from pretrain.errors import UserError
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Examples, Objective
from pretrain.objectives.masking import Masker
from pretrain.storage.cache import Cache


class MaskedLM(Objective):
    terms = ("mlm",)
    shortest = 3

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        is_encoder = not (config.is_encoder_decoder or getattr(config, "is_decoder", False))
        if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or not is_encoder:
            raise UserError(
                f"objective.name: mlm needs an encoder with a masked-LM head, which this {config.model_type} is not.",
                "Choose a model such as bert-base or modernbert-base.",
            )
        return transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)]

    def examples(self, corpus: Corpus, seed: int, cache: Cache) -> Examples:
        return _MaskedWindows(self, corpus, seed, cache)

    def predict(self, model: PackedModel, batch: PackedBatch) -> dict[str, torch.Tensor]:
        return {"mlm": model(batch, batch.targets["mlm"].positions).logits.squeeze(0)}


class _MaskedWindows:
    """Short sequences come from cutting some windows in two, so that they cost no text."""

    def __init__(self, objective: Objective, corpus: Corpus, seed: int, cache: Cache) -> None:
        self._corpus, self._seed, self._vocabulary = corpus, seed, objective.vocabulary
        self._mask = Masker(objective.config, objective.vocabulary)
        self._windows = Windows(corpus, objective.max_length - 2, cache)
        short_share = objective.config.short_seq_prob or 0.0
        self._num_cut = round(len(self._windows) * short_share / (2 - short_share))
        self.tokens_per_epoch: float = corpus.num_tokens + 2 * len(self)

    def __len__(self) -> int:
        return len(self._windows) + self._num_cut

    def length(self, index: int, epoch: int) -> int:
        begin, end = self._span(index, epoch)
        return end - begin + 2

    def build(self, index: int, epoch: int) -> Example:
        text = self._corpus.tokens(*self._span(index, epoch))
        input_ids = np.concatenate([[self._vocabulary.cls_id], text, [self._vocabulary.sep_id]], dtype=np.int64)
        corrupted, targets = self._mask(input_ids, self._seed, index, epoch)
        return Example(corrupted, {"mlm": targets})

    def _span(self, index: int, epoch: int) -> Span:
        if not self._num_cut:
            return self._windows[index]
        # The examples are spread evenly over the windows, from an offset that moves with the epoch.
        count = len(self._windows)
        window = index * count // len(self)
        is_first = (index - 1) * count // len(self) != window
        is_last = (index + 1) * count // len(self) != window
        begin, end = self._windows[(window + derive_seed("short", self._seed, epoch)) % count]
        if (is_first and is_last) or end - begin == 1:
            return begin, end
        cut = begin + 1 + derive_seed("cut", self._seed, epoch, window) % (end - begin - 1)
        return (begin, cut) if is_first else (cut, end)
