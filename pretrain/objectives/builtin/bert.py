"""Masked LM and next-sentence prediction on `[CLS] A [SEP] B [SEP]`. Label 1 means that B is random.

Google's script walks through a document, and returns the sentences that a random B displaced to the next example.
Here an example must follow from its index alone. So of every three chunks of sentences, two become true pairs, and
the third gives two examples: each of its halves is an A with a random B. No text is displaced, and half the labels
are 1.
"""

import random
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
import transformers

from pretrain.data.store.corpus import Corpus, Span
from pretrain.data.stream.order import derive_seed
from pretrain.data.stream.spans import SentenceChunks, fill
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective, Prediction, per_sequence, sequence_label, unfit_model
from pretrain.objectives.texts.windows import Text, Texts, text_of
from pretrain.storage.cache import Cache

_DEFAULT_SHORT_SHARE = 0.1


class NextSentence(Objective):
    terms: ClassVar[tuple[str, ...]] = ("mlm", "nsp")
    shortest = 5
    needs_sentences = True
    label_kind = "class"
    needs_mask_token = True
    length_change = 0

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        has_head = (
            config.model_type == "albert" or type(config) in transformers.MODEL_FOR_NEXT_SENTENCE_PREDICTION_MAPPING
        )
        if not has_head or config.type_vocab_size < 2 or getattr(config, "is_decoder", False):
            raise unfit_model(config, "an encoder with a next-sentence head and two segments", "bert-base")
        return transformers.MODEL_FOR_PRETRAINING_MAPPING[type(config)]

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return Pairs(self, corpus, seed, cache)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        input_ids, masked = self.mask(text, rng)
        return Example(input_ids, {"mlm": masked, self.terms[1]: sequence_label(text.label)}, text.second_segment)

    def predict(self, model: PackedModel, batch: PackedBatch) -> Mapping[str, Prediction]:
        output, term = model(batch, batch.targets["mlm"].positions), self.terms[1]
        pairs = output["sop_logits" if "sop_logits" in output else "seq_relationship_logits"]
        return {"mlm": output.prediction_logits.squeeze(0), term: per_sequence(pairs, batch.targets[term])}


class Pair(NamedTuple):
    a: Span
    b: Span
    label: int


class Pairs:
    def __init__(self, objective: Objective, corpus: Corpus, seed: int, cache: Cache) -> None:
        self._corpus, self.seed, self._vocabulary = corpus, seed, objective.vocabulary
        self._width = objective.max_length - 3
        short_share = objective.config.short_seq_prob
        short_share = _DEFAULT_SHORT_SHARE if short_share is None else short_share
        self.chunks = SentenceChunks(corpus, self._width, short_share, cache)
        self.tokens_per_epoch: float = (corpus.num_tokens / len(self.chunks) + 3) * len(self)

    def __len__(self) -> int:
        return len(self.chunks) + len(self.chunks) // 3

    def length(self, index: int, epoch: int) -> int:
        a, b, _ = self.pair(index, epoch)
        return a[1] - a[0] + b[1] - b[0] + 2 + self._vocabulary.has_start

    def get(self, index: int, epoch: int) -> Text:
        a, b, label = self.pair(index, epoch)
        return text_of(self._corpus, self._vocabulary, [a, b], label)

    def pair(self, index: int, epoch: int) -> Pair:
        group, slot = divmod(index, 4)
        is_whole_group = 3 * group + 3 <= len(self.chunks)
        halved = derive_seed("halved", self.seed, epoch, group) % 3 if is_whole_group else None
        chunk = 3 * group + (slot if slot < 3 or halved is None else halved)
        begin, end = self.chunks[chunk]
        if (cut := self.cut(chunk, epoch)) is None:
            a = begin, end
        elif slot == 3:
            a = cut, end
        elif slot == halved:
            a = begin, cut
        else:
            return Pair((begin, cut), (cut, end), 0)
        rng = random.Random(derive_seed("random", self.seed, epoch, index))
        return Pair(a, self._random_b(a, max(1, end - begin - (a[1] - a[0])), rng), 1)

    def cut(self, chunk: int, epoch: int) -> int | None:
        """At a sentence boundary, or inside a lone sentence, which would otherwise give its label away."""
        begin, end = self.chunks[chunk]
        cuts = self._corpus.sentence_breaks(begin, end) or range(begin + 1, end)
        return cuts[derive_seed("cut", self.seed, epoch, chunk) % len(cuts)] if cuts else None

    def _random_b(self, a: Span, goal: int, rng: random.Random) -> Span:
        """Whole sentences, as far as they fit, from a uniform place in another document."""
        corpus = self._corpus
        # A corpus of one document has only its own other parts to offer.
        avoid = corpus.document(corpus.document_at(a[0])) if corpus.num_documents > 1 else a
        outside = corpus.num_tokens - (avoid[1] - avoid[0])
        if not outside:
            return a
        token = rng.randrange(outside)
        token += avoid[1] - avoid[0] if token >= avoid[0] else 0
        first, end = corpus.document(corpus.document_at(token))
        earliest = max(first, token - self._width)
        begin = [earliest, *corpus.sentence_breaks(earliest, token + 1)][-1]
        return begin, fill(corpus, (begin, end), goal, self._width - (a[1] - a[0]))
