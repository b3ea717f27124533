"""A text for each record of a table, with its label, its second text or its translation. Long ones are truncated."""

from dataclasses import replace

import numpy as np

from pretrain.data.store.labels import label_of
from pretrain.data.store.shard import TARGET
from pretrain.objectives.texts.base import Text, Texts, wrap


class RecordTexts(Texts):
    is_one_sequence = True
    """Whether the second text is a second segment. Otherwise it is a decoder's target."""

    def prepare(self) -> None:
        objective, corpus = self.objective, self.corpus
        # A classifier's pairs are laid out as its tokenizer will lay them out for the exported model.
        self._has_labels = objective.needs.column == "label"
        self._separators = objective.vocabulary.pair_separators if self._has_labels else 1
        self._has_segments = objective.vocabulary.marks_segments or not self._has_labels
        tokens = corpus.num_tokens + sum(shard.layout[TARGET]["count"] for shard in corpus.shards)
        self.tokens_per_epoch = min(tokens + 3 * len(self), 2 * objective.max_length * len(self))

    def count_cut(self) -> int:
        """The number of records that are truncated."""
        count, budget = 0, self.objective.max_length - 2
        for first, second in zip(self.corpus.document_lengths(), self.corpus.target_lengths(), strict=True):
            together = first + second + self._separators * ((second > 0) | (not self._has_labels))
            count += int(np.sum((together if self.is_one_sequence else np.maximum(first, second)) > budget))
        return count

    def get(self, index: int, epoch: int) -> Text:
        objective, corpus = self.objective, self.corpus
        (begin, end), (shard, record) = corpus.document(index), corpus.locate(index)
        second, budget = shard.record(record, TARGET), objective.max_length - 2
        label = objective.label_value(label_of(shard, record)) if self._has_labels else None
        if not self.is_one_sequence:
            text = self.text_of([(begin, min(end, begin + budget))])
            return replace(text, target=wrap(objective.target_vocabulary, second[:budget]))
        if label is not None and not len(second):
            return self.text_of([(begin, min(end, begin + budget))], label)
        # The longer side is truncated first.
        vocabulary, budget = objective.vocabulary, budget - self._separators
        kept = min(end - begin, max(budget // 2, budget - len(second)))
        between: list[list[int]] = [[]] * (self._separators - 1)
        ids = wrap(vocabulary, corpus.tokens(begin, begin + kept), *between, second[: budget - kept])
        return Text(ids, kept + self._separators + vocabulary.has_start if self._has_segments else None, label)
