"""Predicting the next token, and for `bilm` the one before too, with the same model on the reversed window."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
import transformers

from pretrain.data.store.corpus import Corpus
from pretrain.data.stream.spans import Windows
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective, unfit_model
from pretrain.objectives.texts.windows import Text, Texts
from pretrain.storage.cache import Cache
from pretrain.tokenization.tokenizer import Vocabulary


class CausalLM(Objective):
    terms: ClassVar[tuple[str, ...]] = ("lm",)
    default_model = "gpt2-tiny"
    reads_any_examples = False
    length_change: ClassVar[int | None] = -1

    @property
    def label_share(self) -> float:
        return 1.0

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise unfit_model(config, "a model that can be causal", "gpt2-base or bert-base")
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            config.is_decoder = True

    @torch.no_grad()
    def bind(self, model: PackedModel) -> None:
        """Some families have a causal class but another switch, and would read their answers."""
        if model.stock.device.type == "meta":
            return  # a plan's model has no weights
        ordinary = np.flatnonzero(~self.vocabulary.is_special)
        rows = [PackedBatch.of([Example(ordinary[[0, 0, last]])], ()) for last in (0, -1)]
        kernel, model.kernel = model.kernel, "plain"  # the model is not on its device yet
        first, second = (model.eval()(row, torch.arange(2)).logits for row in rows)
        model.train().kernel = kernel
        if not torch.allclose(first, second, rtol=0, atol=1e-6):
            raise unfit_model(model.stock.config, "a causal model", "gpt2-base")

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return _OverlappingWindows(corpus, self.vocabulary, self.max_length - 1, cache)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        return next_tokens(text.ids, "lm")

    def largest_example(self) -> Example:
        return next_tokens(np.append(self.longest_text().ids, self.vocabulary.sep_id), self.terms[0])


class TwoWayLM(CausalLM):
    terms = ("forward", "backward")
    length_change = 0

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return _BothWays(_BareWindows(corpus, self.max_length, cache))

    def stored_texts(self, texts: Texts) -> Texts:
        return _BothWays(texts)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        if text.label:
            return next_tokens(np.append(text.ids[::-1], self.vocabulary.cls_id), "backward")
        return next_tokens(np.append(text.ids, self.vocabulary.sep_id), "forward")


def next_tokens(ids: np.ndarray, term: str) -> Example:
    return Example(ids[: max(1, len(ids) - 1)], {term: Targets(np.arange(len(ids) - 1), ids[1:])})


class _BareWindows:
    def __init__(self, corpus: Corpus, width: int, cache: Cache) -> None:
        self.corpus, self.windows = corpus, Windows(corpus, width, cache)
        self.tokens_per_epoch: float = corpus.num_tokens

    def __len__(self) -> int:
        return len(self.windows)

    def length(self, index: int, epoch: int) -> int:
        return len(self.get(index, epoch).ids)

    def get(self, index: int, epoch: int) -> Text:
        return Text(self.corpus.tokens(*self.windows[index]).astype(np.int64))


class _OverlappingWindows(_BareWindows):
    """Each starts with the token before it, so that every token of `[CLS] document [SEP]` is predicted once."""

    def __init__(self, corpus: Corpus, vocabulary: Vocabulary, width: int, cache: Cache) -> None:
        super().__init__(corpus, width, cache)
        self._vocabulary = vocabulary

    def get(self, index: int, epoch: int) -> Text:
        begin, end = self.windows[index]
        first, last = self.corpus.document(self.corpus.document_at(begin))
        before = self.corpus.tokens(begin - 1, begin) if begin > first else [self._vocabulary.cls_id]
        after = np.array([self._vocabulary.sep_id] if end == last else [], np.int64)
        return Text(np.concatenate([before, self.corpus.tokens(begin, end), after], dtype=np.int64))


class _BothWays:
    """Each text twice. Label 1 asks for its reversal."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        self.tokens_per_epoch = 2 * texts.tokens_per_epoch

    def __len__(self) -> int:
        return 2 * len(self._texts)

    def length(self, index: int, epoch: int) -> int:
        return self._texts.length(index // 2, epoch)

    def get(self, index: int, epoch: int) -> Text:
        return replace(self._texts.get(index // 2, epoch), label=index % 2)
