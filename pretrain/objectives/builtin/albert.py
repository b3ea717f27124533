"""Masked LM and sentence order: B follows A in the text, and label 1 means that they were swapped."""

from pretrain.data.store.corpus import Corpus
from pretrain.data.stream.order import derive_seed
from pretrain.objectives.builtin.bert import NextSentence, Pair, Pairs
from pretrain.objectives.texts.windows import Texts
from pretrain.storage.cache import Cache


class SentenceOrder(NextSentence):
    terms = ("mlm", "sop")
    default_model = "albert-tiny"
    reads_any_examples = False

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return _OrderedPairs(self, corpus, seed, cache)


class _OrderedPairs(Pairs):
    def __len__(self) -> int:
        return len(self.chunks)

    def pair(self, index: int, epoch: int) -> Pair:
        begin, end = self.chunks[index]
        if (cut := self.cut(index, epoch)) is None:
            return Pair((begin, end), (begin, end), 0)  # one token has no order
        if derive_seed("swap", self.seed, epoch, index) % 2:
            return Pair((cut, end), (begin, cut), 1)
        return Pair((begin, cut), (cut, end), 0)
