"""Masked LM and sentence order prediction: B follows A in the text, and label 1 means that they were swapped."""

from dataclasses import replace

from pretrain.data.stream.order import derive_seed
from pretrain.objectives.builtin.bert import NextSentence, Pair, Pairs


class _OrderedPairs(Pairs):
    has_random_pairs = False

    def pair(self, index: int, epoch: int) -> Pair:
        begin, end = self.chunks[index]
        if (cut := self.cut(index, epoch)) is None:
            return Pair((begin, end), (begin, end), 0)  # one token has no order
        if derive_seed("swap", self.seed, epoch, index) % 2:
            return Pair((cut, end), (begin, cut), 1)
        return Pair((begin, cut), (cut, end), 0)


class SentenceOrder(NextSentence):
    needs = replace(NextSentence.needs, accepts_any_preprocessed=False)
    texts_class = _OrderedPairs
    default_model = "albert-tiny"
    terms = ("mlm", "sop")
