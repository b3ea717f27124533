"""A text for each run of whole sentences, which an objective rearranges into a source and a target."""

from collections.abc import Callable

import numpy as np

from pretrain.data.store.corpus import Corpus
from pretrain.data.stream.order import derive_seed
from pretrain.data.stream.spans import SentenceChunks
from pretrain.objectives.base import Objective
from pretrain.objectives.texts.windows import Text, wrap
from pretrain.storage.cache import Cache

Sentences = list[np.ndarray]
Arrange = Callable[[Sentences, np.random.Generator], tuple[Sentences, Sentences]]


class SentenceTexts:
    def __init__(self, objective: Objective, arrange: Arrange, corpus: Corpus, seed: int, cache: Cache) -> None:
        self._vocabulary, self._arrange, self._corpus, self._seed = objective.vocabulary, arrange, corpus, seed
        self._chunks = SentenceChunks(corpus, objective.max_length - 2, objective.config.short_seq_prob or 0.0, cache)
        self.tokens_per_epoch: float = 1.5 * corpus.num_tokens + 3 * len(self)

    def __len__(self) -> int:
        return len(self._chunks)

    def length(self, index: int, epoch: int) -> int:
        return len(self.get(index, epoch).ids)

    def get(self, index: int, epoch: int) -> Text:
        begin, end = self._chunks[index]
        cuts = np.array(self._corpus.sentence_breaks(begin, end), np.int64) - begin
        rng = np.random.default_rng(derive_seed("sentences", self._seed, index, epoch))
        sides = self._arrange(np.split(self._corpus.tokens(begin, end).astype(np.int64), cuts), rng)
        source, target = (wrap(self._vocabulary, np.concatenate(side)) for side in sides)
        return Text(source, target=target)
