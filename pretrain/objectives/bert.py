"""Masked LM and next-sentence prediction on `[CLS] A [SEP] B [SEP]`. Label 1 means that B is random.

Google's script walks through a document, and returns the sentences that a random B displaced to the next example.
Here an example must follow from its index alone. So of every three chunks of sentences, two become true pairs, and
the third gives two examples: each of its halves is an A with a random B. No text is displaced, and half the labels
are 1.
"""

import random
from typing import NamedTuple

import numpy as np
import torch
import transformers

from pretrain.data.corpus import Corpus, Span
from pretrain.data.cuts import SentenceChunks, fill
from pretrain.data.order import derive_seed
from pretrain.errors import UserError
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Examples, Objective
from pretrain.objectives.masking import Masker
from pretrain.storage.cache import Cache

_DEFAULT_SHORT_SHARE = 0.1


class NextSentence(Objective):
    terms = ("mlm", "nsp")
    needs_sentences = True
    shortest = 5

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        has_head = type(config) in transformers.MODEL_FOR_NEXT_SENTENCE_PREDICTION_MAPPING
        if not has_head or config.type_vocab_size < 2 or getattr(config, "is_decoder", False):
            raise UserError(
                f"objective.name: bert needs an encoder with a next-sentence head and two segments, which this "
                f"{config.model_type} is not.",
                "Use objective.name: mlm, or a BERT model.",
            )
        return transformers.MODEL_FOR_PRETRAINING_MAPPING[type(config)]

    def examples(self, corpus: Corpus, seed: int, cache: Cache) -> Examples:
        return _Pairs(self, corpus, seed, cache)

    def predict(self, model: PackedModel, batch: PackedBatch) -> dict[str, torch.Tensor]:
        output = model(batch, batch.targets["mlm"].positions)
        # Every sequence has a label, but for a filler, which is alone in its micro-batch.
        pairs = output.seq_relationship_logits[: len(batch.targets["nsp"].labels)]
        return {"mlm": output.prediction_logits.squeeze(0), "nsp": pairs}


class _Pair(NamedTuple):
    a: Span
    b: Span
    is_random: bool


class _Pairs:
    def __init__(self, objective: Objective, corpus: Corpus, seed: int, cache: Cache) -> None:
        self._corpus, self._seed, self._vocabulary = corpus, seed, objective.vocabulary
        self._mask = Masker(objective.config, objective.vocabulary)
        self._width = objective.max_length - 3
        short_share = objective.config.short_seq_prob
        short_share = _DEFAULT_SHORT_SHARE if short_share is None else short_share
        self._chunks = SentenceChunks(corpus, self._width, short_share, cache)
        self.tokens_per_epoch: float = (corpus.num_tokens / len(self._chunks) + 3) * len(self)

    def __len__(self) -> int:
        return len(self._chunks) + len(self._chunks) // 3

    def length(self, index: int, epoch: int) -> int:
        a, b, _ = self._pair(index, epoch)
        return a[1] - a[0] + b[1] - b[0] + 3

    def build(self, index: int, epoch: int) -> Example:
        a, b, is_random = self._pair(index, epoch)
        cls, sep = [self._vocabulary.cls_id], [self._vocabulary.sep_id]
        input_ids = np.concatenate([cls, self._corpus.tokens(*a), sep, self._corpus.tokens(*b), sep], dtype=np.int64)
        corrupted, masked = self._mask(input_ids, self._seed, index, epoch)
        targets = {"mlm": masked, "nsp": Targets(np.array([0]), np.array([int(is_random)]))}
        return Example(corrupted, targets, second_segment=a[1] - a[0] + 2)

    def _pair(self, index: int, epoch: int) -> _Pair:
        group, slot = divmod(index, 4)
        is_whole_group = 3 * group + 3 <= len(self._chunks)
        halved = derive_seed("halved", self._seed, epoch, group) % 3 if is_whole_group else None
        chunk = 3 * group + (slot if slot < 3 or halved is None else halved)
        begin, end = self._chunks[chunk]
        cut = self._cut(begin, end, derive_seed("cut", self._seed, epoch, chunk))
        if cut is None:
            a = begin, end
        elif slot == 3:
            a = cut, end
        elif slot == halved:
            a = begin, cut
        else:
            return _Pair((begin, cut), (cut, end), is_random=False)
        draws = random.Random(derive_seed("random", self._seed, epoch, index))
        return _Pair(a, self._random_b(a, max(1, end - begin - (a[1] - a[0])), draws), is_random=True)

    def _cut(self, begin: int, end: int, draw: int) -> int | None:
        """At a sentence boundary, or inside a lone sentence, which would otherwise give its label away."""
        cuts = self._corpus.sentence_breaks(begin, end) or range(begin + 1, end)
        return cuts[draw % len(cuts)] if cuts else None

    def _random_b(self, a: Span, goal: int, draws: random.Random) -> Span:
        """Whole sentences, as far as they fit, from a uniform place in another document."""
        corpus = self._corpus
        # A corpus of one document has only its own other parts to offer.
        avoid = corpus.document(corpus.document_at(a[0])) if corpus.num_documents > 1 else a
        outside = corpus.num_tokens - (avoid[1] - avoid[0])
        if not outside:
            return a
        token = draws.randrange(outside)
        token += avoid[1] - avoid[0] if token >= avoid[0] else 0
        first, end = corpus.document(corpus.document_at(token))
        earliest = max(first, token - self._width)
        begin = [earliest, *corpus.sentence_breaks(earliest, token + 1)][-1]
        return begin, fill(corpus, (begin, end), goal, self._width - (a[1] - a[0]))
